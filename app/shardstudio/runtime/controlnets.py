"""What diffusers' pipelines with ControlNets have in common."""

from collections.abc import Sequence
from typing import Any

from shardstudio.requests.prepared import ControlMap


def control_arguments(controls: Sequence[ControlMap]) -> dict[str, Any]:
    """Every one is a full list: given a scalar start or end, diffusers drops the second image."""
    return {
        "control_image": [control.image for control in controls],
        "control_mode": [control.mode for control in controls],
        "controlnet_conditioning_scale": [control.scale for control in controls],
        "control_guidance_start": [control.start for control in controls],
        "control_guidance_end": [control.end for control in controls],
    }


def skip_idle_controls(multi: Any, nothing: Any, *by_control: str) -> None:
    """diffusers runs a ControlNet even when it then multiplies the result by zero.

    ``nothing`` is its result without residuals. ``by_control`` are the arguments, beside the
    scales, that have an entry for each control.
    """
    forward = multi.forward

    def call(*args: Any, **kwargs: Any) -> Any:
        scales = kwargs["conditioning_scale"]
        active = [index for index, scale in enumerate(scales) if scale]
        if len(active) == len(scales):
            return forward(*args, **kwargs)
        if not active:
            return nothing
        for name in ("conditioning_scale", *by_control):
            kwargs[name] = [kwargs[name][index] for index in active]
        nets = multi.nets if len(multi.nets) == 1 else [multi.nets[index] for index in active]
        return type(multi)(nets).forward(*args, **kwargs)

    multi.forward = call
