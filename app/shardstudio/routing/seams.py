"""Arguments that a ``forward`` adds or joins itself, outside any child module.

Each function here sends them, in ``kwargs``, straight to the device where that happens.
"""

import math
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import torch

from .calls import Call
from .layout import Layout
from .wiring import for_class

RESIDUALS = "controlnet_block_samples"


def send_joined(layout: Layout, module: Any, kwargs: dict[str, Any], call: Call) -> dict[str, Any]:
    """Return ``kwargs`` with the arguments that ``module`` joins where it joins them."""
    seam = for_class(_SEAMS, module)
    if seam is None:
        return kwargs
    sent = dict(kwargs)
    try:
        seam(layout, module, sent, call)
    except (AttributeError, LookupError):
        return kwargs  # another version's class, or another caller's arguments
    return sent


def _flux_ids(layout: Layout, model: Any, kwargs: dict[str, Any], call: Call) -> None:
    # The rotary tables are far larger than the ids, so they are made beside the first block.
    first_block = [*model.transformer_blocks, *model.single_transformer_blocks][0]
    for name in kwargs.keys() & {"txt_ids", "img_ids"}:
        kwargs[name] = call.send(kwargs[name], layout.device(first_block))


def _for_each_block(
    layout: Layout, blocks: Any, residuals: Any, call: Call, *, in_turn: bool = False
) -> list[Any]:
    """With one entry per block, both of a model's indexing rules give block i entry i."""
    count, interval = len(residuals), math.ceil(len(blocks) / len(residuals))
    return [
        call.send(residuals[index % count if in_turn else index // interval], layout.device(block))
        for index, block in enumerate(blocks)
    ]


def _flux(layout: Layout, model: Any, kwargs: dict[str, Any], call: Call) -> None:
    _flux_ids(layout, model, kwargs, call)
    for name, blocks, in_turn in (
        (RESIDUALS, model.transformer_blocks, bool(kwargs.get("controlnet_blocks_repeat"))),
        ("controlnet_single_block_samples", model.single_transformer_blocks, False),
    ):
        if residuals := kwargs.get(name):
            kwargs[name] = _for_each_block(layout, blocks, residuals, call, in_turn=in_turn)


def _qwen(layout: Layout, model: Any, kwargs: dict[str, Any], call: Call) -> None:
    if (name := "encoder_hidden_states_mask") in kwargs:
        kwargs[name] = call.send(kwargs[name], layout.device(model.txt_in))
    if residuals := kwargs.get(RESIDUALS):
        kwargs[RESIDUALS] = _for_each_block(layout, model.transformer_blocks, residuals, call)


def _z_image(layout: Layout, model: Any, kwargs: dict[str, Any], call: Call) -> None:
    """Its other arguments go to its first device, and a read-only mapping is passed over there."""
    if residuals := kwargs.get(RESIDUALS):
        devices = [layout.device(layer) for layer in model.layers]
        sent = {index: call.send(own, devices[index]) for index, own in residuals.items()}
        kwargs[RESIDUALS] = MappingProxyType(sent)


def _skip_devices(layout: Layout, block: Any) -> list[torch.device]:
    layers = [*getattr(block, "attentions", block.resnets), *(block.downsamplers or ())]
    return [layout.device(layer) for layer in layers]


def _send_each(call: Call, tensors: Any, devices: list[torch.device]) -> Any:
    sent = [call.send(tensor, device) for tensor, device in zip(tensors, devices, strict=False)]
    return type(tensors)(sent)


def _unet(layout: Layout, unet: Any, kwargs: dict[str, Any], call: Call) -> None:
    if not any(kwargs[name] is not None for name in kwargs if "additional_residual" in name):
        return
    skips, ends = [layout.device(unet.conv_in)], []
    for block in unet.down_blocks:
        skips += _skip_devices(layout, block)
        attentions = getattr(block, "attentions", None)
        ends.append(layout.device(attentions[-1]) if attentions else skips[-1])
    middle = layout.device(unet.mid_block.resnets[-1]) if unet.mid_block else skips[-1]
    for name, devices in (
        ("down_block_additional_residuals", skips),
        ("down_intrablock_additional_residuals", [*ends, middle]),  # T2I adapters
    ):
        if kwargs.get(name) is not None:
            kwargs[name] = _send_each(call, kwargs[name], devices)
    if (name := "mid_block_additional_residual") in kwargs:
        kwargs[name] = call.send(kwargs[name], middle)


def _unet_controlnet(layout: Layout, net: Any, kwargs: dict[str, Any], call: Call) -> None:
    call.gather_residuals = bool(kwargs.get("guess_mode"))


def _up_block(layout: Layout, block: Any, kwargs: dict[str, Any], call: Call) -> None:
    devices = [layout.device(resnet) for resnet in block.resnets]
    kwargs["hidden_states"] = call.send(kwargs["hidden_states"], devices[0])
    skips = kwargs["res_hidden_states_tuple"]
    kwargs["res_hidden_states_tuple"] = _send_each(call, skips, devices[::-1])


_SEAMS: dict[str, Callable[..., None]] = {
    "FluxTransformer2DModel": _flux,
    "FluxControlNetModel": _flux_ids,
    "Flux2Transformer2DModel": _flux_ids,
    "QwenImageTransformer2DModel": _qwen,
    "ZImageTransformer2DModel": _z_image,
    "UNet2DConditionModel": _unet,
    "ControlNetModel": _unet_controlnet,
    "ControlNetUnionModel": _unet_controlnet,
    "UpBlock2D": _up_block,
    "CrossAttnUpBlock2D": _up_block,
}
