"""One picture's call of its pipeline: progress, previews, cancelling and timing."""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from shardstudio.checkpoints import Stack
from shardstudio.events import Drawn, Progress, Tell
from shardstudio.planning.cost.vae import SWATCH_LATENTS, SWATCHES
from shardstudio.requests.prepared import Prepared
from shardstudio.runtime import devices, pipelines
from shardstudio.runtime.checks import Checks
from shardstudio.runtime.families import Tensors, runtime_of

_PREVIEW_SECONDS = 0.5


class Palette:
    """For cheap previews: a linear map from a guess of the clean latents to colours.

    It is fitted to the loaded VAE by encoding a card of colour swatches, so it suits any VAE.
    """

    def __init__(self, pipe: Any, stack: Stack, device: torch.device) -> None:
        family = runtime_of(stack.family)
        self._vae_latents = functools.partial(family.vae_latents, pipe)
        generator = torch.Generator().manual_seed(0)
        colours = 2 * torch.rand(1, 3, SWATCHES, SWATCHES, generator=generator) - 1
        card = torch.nn.functional.interpolate(
            colours, scale_factor=SWATCH_LATENTS * stack.vae_scale
        )
        encoded = pipe.vae.encode(family.vae_pixels(card).to(device))
        latents = encoded.latents if hasattr(encoded, "latents") else encoded.latent_dist.mode()
        inputs = _rows(latents[0, ..., 1::SWATCH_LATENTS, 1::SWATCH_LATENTS].cpu().float())
        ridge = 1e-2 * torch.eye(inputs.shape[1])
        self._map = torch.linalg.solve(
            inputs.T @ inputs + ridge, inputs.T @ colours[0].flatten(1).T
        )

    def picture(self, step_latents: torch.Tensor, size: tuple[int, int]) -> Image.Image:
        latents = self._vae_latents(step_latents.cpu().float(), size)[0]
        colours = (_rows(latents) @ self._map).view(*latents.shape[1:], 3)
        return Image.fromarray(((colours + 1) * 127.5).clamp(0, 255).byte().numpy())


def _rows(latents: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(latents.flatten(1).T, (0, 1), value=1.0)


def _clean_guess(
    scheduler: Any, prediction: torch.Tensor, timestep: Any, sample: torch.Tensor
) -> torch.Tensor:
    """A step's own latents are mostly noise until the last steps."""
    if not hasattr(scheduler, "alphas_cumprod"):  # flow matching
        return sample - float(timestep) / scheduler.config.num_train_timesteps * prediction
    alphas = scheduler.alphas_cumprod
    alpha = float(alphas[min(round(float(timestep)), len(alphas) - 1)])
    noisy = scheduler.scale_model_input(sample, timestep)
    kind = scheduler.config.get("prediction_type")
    if kind == "v_prediction":
        return alpha**0.5 * noisy - (1 - alpha) ** 0.5 * prediction
    if kind == "sample":
        return prediction
    return (noisy - (1 - alpha) ** 0.5 * prediction) / max(alpha, 1e-6) ** 0.5


@dataclass
class Drawing:
    stack: Stack
    inputs: Prepared
    seed: int
    tell: Tell
    checks: Checks
    start_steps: Callable[[Any], None]  # gets the timesteps
    end_step: Callable[[int], None]  # gets each index, and raises to stop
    palette: Palette | None

    def __post_init__(self) -> None:
        self._guess: torch.Tensor | None = None  # of the clean latents
        self._previewed = 0.0
        self._started = self._loop_started = self._loop_ended = devices.now()
        self._step_seconds: list[float] = []

    def run(self, shared_pipe: Any, embeddings: Tensors, *, decodes: bool) -> Any:
        """The picture, or its latents."""
        # A pipeline and its scheduler keep a call's state on themselves.
        pipe = copy.copy(shared_pipe)
        pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config)
        arguments = pipelines.call_arguments(pipe, self.stack, self.inputs, self.seed)
        self._watch(pipe.scheduler)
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
            vars(pipe.scheduler).clear()
            vars(pipe).clear()
            self._guess = None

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

    def _watch(self, scheduler: Any) -> None:
        step, numbers = scheduler.step, itertools.count(1)

        @functools.wraps(step)  # the pipeline reads the signature
        def watched(prediction: Any, timestep: Any, sample: Any, **kwargs: Any) -> Any:
            if self.palette:
                self._guess = _clean_guess(scheduler, prediction, timestep, sample)
            output = step(prediction, timestep, sample, **kwargs)
            self.checks.require_finite(output[0], f"Denoising step {next(numbers)}")
            return output

        scheduler.step = watched

    def _before_steps(self, pipe: Any) -> None:
        self._loop_started = self._loop_ended = devices.now()
        self.start_steps(pipe.scheduler.timesteps[-pipe.num_timesteps :])
        self.tell(Progress("Denoising", 0, pipe.num_timesteps))

    def _after_step(self, pipe: Any, index: int, *_: Any) -> dict[str, Any]:
        self.end_step(index)
        now, preview = devices.now(), None
        self._step_seconds.append(now - self._loop_ended)
        self._loop_ended = now
        if self.palette and self._guess is not None and now - self._previewed > _PREVIEW_SECONDS:
            self._previewed = now
            preview = self.palette.picture(self._guess, self.inputs.size)
        self.tell(Progress("Denoising", index + 1, pipe.num_timesteps, preview=preview))
        return {}
