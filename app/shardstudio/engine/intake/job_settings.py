"""Fixes the settings that change a job's pictures, and finds the hardware that honours them."""

from collections.abc import Mapping
from dataclasses import replace

from shardstudio.checkpoints import Stack
from shardstudio.errors import BadInput
from shardstudio.planning import Host, precision
from shardstudio.planning.strategies import STRATEGIES
from shardstudio.requests.rendering import Rendering
from shardstudio.settings import Hardware


def completed(
    asked: Rendering, hardware: Hardware, stack: Stack, host: Host
) -> tuple[Rendering, list[str]]:
    """With the server's values for those left open, and notices."""
    notices = []
    if precision.is_lacking(host.selected(hardware), asked.dtype):
        notices.append(f"These GPUs lack {asked.dtype}, so the picture will differ a little.")
        asked = replace(asked, dtype=None)
    rendering = replace(_servers_rendering(stack, host, hardware), **asked.given)
    # A plan would refuse it too, but only once the model's first files were fetched.
    if rendering.dtype == "float16" and (reason := precision.obstacle(stack, host, "float16")):
        raise BadInput(reason)
    return rendering, notices


def hardware_for(rendering: Rendering, hardware: Hardware, stack: Stack, host: Host) -> Hardware:
    """The server's cards and placement, with the job's own settings."""
    own = replace(hardware, **rendering.with_map_models({}).given)
    # Under the name that other jobs use for it, so that one load serves them all.
    for same in (hardware, replace(hardware, dtype="auto")):
        if rendering.dtype == _dtype(stack, host, same):
            own = replace(own, dtype=same.dtype)
            break
    if own.dtype != hardware.dtype and precision.is_lacking(host.selected(own), own.dtype):
        raise BadInput(
            f"This job is made in {own.dtype}, which these GPUs lack. Retry it on the GPUs that "
            "it began on, or ask for it anew."
        )
    strategy, chosen = STRATEGIES.get(own.strategy), host.selected(own)
    if own != hardware and strategy:
        reason = strategy.obstacle(stack, chosen, own)
        if reason or precision.obstacle(stack, chosen, own.dtype):
            own = replace(own, strategy="auto")
    return own


def differences(
    rendering: Rendering,
    hardware: Hardware,
    stack: Stack,
    host: Host,
    map_models: Mapping[str, str],
) -> Rendering:
    """Those of its settings that a new job would not get. ``map_models`` are the server's."""
    usual = _servers_rendering(stack, host, hardware).with_map_models(map_models)
    given = rendering.given.items()
    return Rendering(**{name: value for name, value in given if value != getattr(usual, name)})


def in_words(rendering: Rendering) -> str:
    parts = []
    if rendering.dtype:
        parts.append(f"precision {rendering.dtype}")
    if rendering.int8 is not None:
        parts.append(f"int8 {'on' if rendering.int8 else 'off'}")
    if rendering.fp8 is not None:
        parts.append(f"fp8 {'on' if rendering.fp8 else 'off'}")
    if rendering.block_cache is not None:
        parts.append(f"first-block caching {rendering.block_cache or 'off'}")
    parts += [f"{kind} model {model}" for kind, model in rendering.map_models.items()]
    return ", ".join(parts)


def _servers_rendering(stack: Stack, host: Host, hardware: Hardware) -> Rendering:
    dtype = _dtype(stack, host, hardware)
    return Rendering(dtype, hardware.fp8, hardware.block_cache, int8=hardware.int8)


def _dtype(stack: Stack, host: Host, hardware: Hardware) -> str | None:
    return precision.of_every_plan(stack, host.selected(hardware), hardware.dtype)
