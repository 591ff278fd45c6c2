"""What the app changes about Flux ControlNets, from outside."""

from typing import Any


def skip_idle_controls(multi: Any) -> None:
    """diffusers runs a ControlNet even when it then multiplies the result by zero."""
    forward = multi.forward

    def call(**kwargs: Any) -> Any:
        scales = kwargs["conditioning_scale"]
        active = [index for index, scale in enumerate(scales) if scale]
        if len(active) == len(scales):
            return forward(**kwargs)
        if not active:
            return None, None
        for name in ("controlnet_cond", "controlnet_mode", "conditioning_scale"):
            kwargs[name] = [kwargs[name][index] for index in active]
        nets = multi.nets if len(multi.nets) == 1 else [multi.nets[index] for index in active]
        return type(multi)(nets).forward(**kwargs)

    multi.forward = call
