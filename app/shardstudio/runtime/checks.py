"""Turns NaN and infinity into an error that names the stage, and never into a black picture."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardstudio.errors import StudioError


class Checks:
    def __init__(self, has_bfloat16: bool) -> None:
        self._wider = "bfloat16 or float32" if has_bfloat16 else "float32"

    def require_finite(self, tensor: torch.Tensor, stage: str) -> None:
        if bool(torch.isfinite(tensor).all()):
            return
        remedy = (
            "The weights or a LoRA may be damaged: download them again, or lower the LoRA's weight."
        )
        if tensor.dtype == torch.float16:
            remedy = f"It overflowed float16. Choose the precision {self._wider} (--dtype)"
            remedy += ", or for SDXL the VAE sdxl-vae-fp16-fix." if "VAE" in stage else "."
        raise StudioError(f"{stage} gave values that are not finite. {remedy}")

    def guard_vae(self, vae: Any, dtype: torch.dtype) -> None:
        """Also casts its inputs, since it may run in a wider precision than the denoiser."""

        def guarded(
            method: Callable[..., Any], stage: str, tensor: torch.Tensor, **kwargs: Any
        ) -> Any:
            output = method(tensor.to(dtype), **kwargs)
            self.require_finite(getattr(output[0], "parameters", output[0]), stage)
            return output

        vae.encode = functools.partial(guarded, vae.encode, "VAE encoding")
        vae.decode = functools.partial(guarded, vae.decode, "VAE decoding")
