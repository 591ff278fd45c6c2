"""One picture's call of its pipeline: progress, previews, cancelling and timing."""

import copy
from collections.abc import Callable
from typing import Any

from shardstudio.events import Progress
from shardstudio.protocol import Draw
from shardstudio.runtime import devices, pipelines, previews
from shardstudio.runtime.checks import Checks
from shardstudio.runtime.families import Tensors
from shardstudio.worker.service import Channel

_PREVIEW_SECONDS = 0.5


class Drawing:
    def __init__(
        self,
        task: Draw,
        channel: Channel,
        start_steps: Callable[[Any], None],
        end_step: Callable[[int], None],
        palette: previews.Palette | None,
    ) -> None:
        """``start_steps`` gets the timesteps. ``end_step`` gets each index, and raises to stop."""
        self._start_steps = start_steps
        self._task, self._channel, self._end_step, self._palette = task, channel, end_step, palette
        self._guess: previews.CleanGuess | None = None
        self._previewed = 0.0
        self.loop_started = self.loop_ended = 0.0  # on the monotonic clock
        self.step_seconds: list[float] = []

    def run(self, shared_pipe: Any, embeddings: Tensors, checks: Checks, *, decodes: bool) -> Any:
        """The picture, or its latents."""
        # A pipeline and its scheduler keep a call's state on themselves.
        pipe = copy.copy(shared_pipe)
        pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config)
        arguments = pipelines.call_arguments(pipe, self._task)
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

    def _before_steps(self, pipe: Any) -> None:
        self.loop_started = self.loop_ended = devices.now()
        self._start_steps(pipe.scheduler.timesteps[-pipe.num_timesteps :])
        self._channel.send(Progress("Denoising", 0, pipe.num_timesteps))

    def _after_step(self, pipe: Any, index: int, *_: Any) -> dict[str, Any]:
        self._end_step(index)
        before, self.loop_ended, preview = self.loop_ended, devices.now(), None
        self.step_seconds.append(self.loop_ended - before)
        is_due = self.loop_ended - self._previewed > _PREVIEW_SECONDS
        if self._guess and self._palette and is_due:
            self._previewed = self.loop_ended
            preview = self._palette.picture(self._guess.latents, self._task.inputs.size)
        self._channel.send(Progress("Denoising", index + 1, pipe.num_timesteps, preview=preview))
        return {}
