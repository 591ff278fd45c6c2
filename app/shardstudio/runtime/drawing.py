"""One picture's call of its pipeline: progress, previews, cancelling and timing."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardstudio.checkpoints import Stack
from shardstudio.events import Drawn, Progress, Tell
from shardstudio.requests.prepared import Prepared
from shardstudio.runtime import devices, pipelines, previews
from shardstudio.runtime.checks import Checks
from shardstudio.runtime.families import Tensors

_PREVIEW_SECONDS = 0.5


class Drawing:
    def __init__(
        self,
        stack: Stack,
        inputs: Prepared,
        seed: int,
        tell: Tell,
        start_steps: Callable[[Any], None],
        end_step: Callable[[int], None],
        palette: previews.Palette | None,
    ) -> None:
        """``start_steps`` gets the timesteps. ``end_step`` gets each index, and raises to stop."""
        self._stack, self._inputs, self._seed, self._tell = stack, inputs, seed, tell
        self._start_steps, self._end_step, self._palette = start_steps, end_step, palette
        self._guess: previews.CleanGuess | None = None
        self._previewed = 0.0
        self._started = self._loop_started = self._loop_ended = devices.now()
        self._step_seconds: list[float] = []

    def run(
        self,
        shared_pipe: Any,
        embeddings: Tensors,
        home: torch.device,
        checks: Checks,
        *,
        decodes: bool,
    ) -> Any:
        """The picture, or its latents."""
        embeddings = {name: tensor.to(home) for name, tensor in embeddings.items()}
        # A pipeline and its scheduler keep a call's state on themselves.
        pipe = copy.copy(shared_pipe)
        pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config)
        arguments = pipelines.call_arguments(pipe, self._stack, self._inputs, self._seed)
        checks.guard_steps(pipe.scheduler)
        self._guess = previews.CleanGuess(pipe.scheduler) if self._palette else None
        pipelines.on_loop_start(pipe, lambda: self._before_steps(pipe))
        try:
            return pipe(
                **arguments,
                **embeddings,
                callback_on_step_end=self._after_step,
                # It fetches them through locals(), which keeps a step's residuals for another.
                callback_on_step_end_tensor_inputs=[],
                output_type="pil" if decodes else "latent",
            ).images[0]
        finally:
            # They are in reference cycles, and would hold GPU memory until a collection.
            for holder in filter(None, (self._guess, pipe.scheduler, pipe)):
                vars(holder).clear()

    def timed(self, image: Any, text_started: float, busy_seconds: Mapping[int, float]) -> Drawn:
        phases = {
            "text": self._started - text_started,
            "VAE encode": self._loop_started - self._started,
            "denoise": self._loop_ended - self._loop_started,
            "VAE decode": devices.now() - self._loop_ended,
        }
        return Drawn(
            image,
            phases,
            dict(busy_seconds),
            (self._loop_started, self._loop_ended),
            tuple(self._step_seconds),
            whole_span=(text_started, devices.end_of_task()),
        )

    def _before_steps(self, pipe: Any) -> None:
        self._loop_started = self._loop_ended = devices.now()
        self._start_steps(pipe.scheduler.timesteps[-pipe.num_timesteps :])
        self._tell(Progress("Denoising", 0, pipe.num_timesteps))

    def _after_step(self, pipe: Any, index: int, *_: Any) -> dict[str, Any]:
        self._end_step(index)
        now, preview = devices.now(), None
        self._step_seconds.append(now - self._loop_ended)
        self._loop_ended = now
        if self._guess and self._palette and now - self._previewed > _PREVIEW_SECONDS:
            self._previewed = now
            preview = self._palette.picture(self._guess.latents, self._inputs.size)
        self._tell(Progress("Denoising", index + 1, pipe.num_timesteps, preview=preview))
        return {}
