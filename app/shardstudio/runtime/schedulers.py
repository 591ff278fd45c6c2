"""Makes a model's own scheduler, and another sampler with the same noise schedule."""

import inspect
from collections.abc import Mapping
from typing import Any

import diffusers
import torch

from shardstudio.errors import ModelError
from shardstudio.requests.samplers import SAMPLERS


class SinglestepScheduler(diffusers.DPMSolverSinglestepScheduler):
    """A whole step must contain the noise of its first half, where its second call was made.

    diffusers draws the two apart, which leaves a picture with too little contrast.
    """

    def singlestep_dpm_solver_update(
        self, outputs: Any, *, sample: torch.Tensor, order: int, noise: torch.Tensor
    ) -> torch.Tensor:
        if order == 1:
            self._first_noise = noise
        else:
            start, middle, end = self.sigmas[self.step_index - 1 :][:3].tolist()
            # The variance that each half has added by the end, over that of the end.
            first, second = (end / middle) ** 2 - (end / start) ** 2, 1 - (end / middle) ** 2
            share = first / (first + second)
            noise = share**0.5 * self._first_noise + (1 - share) ** 0.5 * noise
        update = super().singlestep_dpm_solver_update
        return update(outputs, sample=sample, order=order, noise=noise)


def own(class_name: str, config: Mapping[str, Any]) -> Any:
    if class_name == "DPMSolverSDEScheduler":
        # It draws its noise on the card and not from the seed, so no picture could be repeated.
        name = "dpm++-sde-karras" if config.get("use_karras_sigmas") else "dpm++-sde"
        return _sampler(name, config)
    try:
        return _built(getattr(diffusers, class_name), config)
    except (ImportError, NotImplementedError, ValueError) as error:
        raise ModelError(
            f"The model's scheduler, {class_name}, cannot be used ({type(error).__name__}). Give "
            "it the scheduler folder of another model of its family."
        ) from error


def replacement(name: str, scheduler: Any) -> Any:
    return _sampler(name, scheduler.config)


def _sampler(name: str, config: Mapping[str, Any]) -> Any:
    sampler = SAMPLERS[name]
    options = dict(sampler.options)
    if "use_karras_sigmas" in options:  # it names its spacing, and the model's would conflict
        options |= {"use_exponential_sigmas": False, "use_beta_sigmas": False}
    cls = getattr(diffusers, sampler.class_name)
    is_singlestep = cls is diffusers.DPMSolverSinglestepScheduler
    return _built(SinglestepScheduler if is_singlestep else cls, config, **options)


def _built(cls: Any, config: Mapping[str, Any], **options: Any) -> Any:
    taken = inspect.signature(cls).parameters
    if config.get("rescale_betas_zero_snr") and "rescale_betas_zero_snr" not in taken:
        # It would ignore the setting, so it gets the schedule that Euler makes of it.
        kept = diffusers.EulerDiscreteScheduler.from_config(dict(config)).alphas_cumprod.double()
        before = torch.cat([torch.ones(1), kept[:-1]])
        options["trained_betas"] = (1 - kept / before).tolist()
    return cls.from_config(dict(config), **{k: v for k, v in options.items() if k in taken})
