"""Compiles a denoiser's repeated blocks."""

import functools
import logging
from collections.abc import Callable, Container
from typing import Any

import torch

_log = logging.getLogger(__name__)
COMPILED_VARIANTS = 128  # of one block class: each card, size and set of LoRAs takes some


def compile_blocks(model: Any, block_classes: Container[str]) -> None:
    """Compile ``forward`` and not the call, which leaves the hooks outside the graph."""
    for module in model.modules():
        if type(module).__name__ in block_classes:
            module.forward = functools.partial(_call_compiled, torch.compile(module.forward))


def _call_compiled(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Past its limit of variants, Dynamo would run new ones uncompiled and say nothing."""
    # For each call, since its settings belong to a thread.
    with torch._dynamo.config.patch(
        recompile_limit=COMPILED_VARIANTS, fail_on_recompile_limit_hit=True
    ):
        try:
            return forward(*args, **kwargs)
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            _log.warning("The compiled variants are dropped, to make room for new ones")
            torch.compiler.reset()
            return forward(*args, **kwargs)
