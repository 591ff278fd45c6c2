"""Decides which modules of a split model need their inputs or outputs moved.

The general rule is right for any module: it computes on one device, and each child that lives
elsewhere hands its result back. A flow saves that round trip for the classes whose ``forward``
only passes a child's result to the next child.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import nn

from .layout import Layout


@dataclass
class Wiring:
    layout: Layout
    inputs: dict[nn.Module, torch.device] = field(default_factory=dict)
    outputs: dict[nn.Module, torch.device] = field(default_factory=dict)
    # Outputs that move only in a call that asks for its residuals on one device.
    gathered: dict[nn.Module, torch.device] = field(default_factory=dict)
    flowing: list[nn.Module] = field(default_factory=list)

    def visit(self, module: nn.Module, deliver_to: torch.device | None = None) -> None:
        devices = self.layout.devices(module)
        if not devices:
            return  # it has no tensors, so it computes wherever its inputs are
        if is_container(module):
            for child in module.children():
                self.visit(child, deliver_to)
            return
        if deliver_to is not None and devices != (deliver_to,):
            self.outputs[module] = deliver_to
        if len(devices) == 1:
            self.inputs[module] = devices[0]
        elif not self._flows(module):
            self.inputs[module] = devices[0]
            self.children(module, meet_on=devices[0])

    def _flows(self, module: nn.Module) -> bool:
        flow = for_class(_FLOWS, module)
        if flow is None:
            return False
        try:
            flow(self, module)
        except (AttributeError, LookupError):
            return False  # another version's class, or one with a part removed
        self.flowing.append(module)
        return True

    def children(
        self, module: nn.Module, meet_on: torch.device | None = None, free: Collection[str] = ()
    ) -> None:
        for name, child in module.named_children():
            self.visit(child, None if name in free else meet_on)


def is_container(module: nn.Module) -> bool:
    """Whether its own hooks never run. Attention processors replace ``__call__`` itself."""
    is_list = isinstance(module, (nn.ModuleList, nn.ModuleDict))
    is_processor = type(module).forward is nn.Module.forward and "forward" not in vars(module)
    return is_list or is_processor


def for_class(
    table: dict[str, Callable[..., None]], module: nn.Module
) -> Callable[..., None] | None:
    """Look up by class name, which spares importing diffusers. Subclasses get the general rule."""
    return table.get(type(module).__name__)


def _chain(wiring: Wiring, module: nn.Module) -> None:
    wiring.children(module)


def _text_stack(wiring: Wiring, module: nn.Module) -> None:
    # The attention mask is built beside the embeddings.
    wiring.inputs[module] = wiring.layout.device(module)
    wiring.children(module)


def _clip(wiring: Wiring, module: nn.Module) -> None:
    _text_stack(wiring, module)
    # Otherwise it copies the token ids there itself, over a link that may be corrupt.
    wiring.visit(module.get_submodule("final_layer_norm"), wiring.layout.device(module))


_TRUNK = (
    *("transformer_blocks", "layers", "control_layers"),
    *("norm_out", "proj_out", "final_layer", "all_final_layer"),
)


def _joined_streams(wiring: Wiring, model: nn.Module) -> None:
    """Text and picture are joined on one device, and then pass from block to block."""
    device = wiring.inputs[model] = wiring.layout.device(model)
    wiring.children(model, meet_on=device, free=_TRUNK)


def _dit_controlnet(wiring: Wiring, net: nn.Module) -> None:
    wiring.children(net)
    for embedder, meets in (
        ("controlnet_x_embedder", "x_embedder" if hasattr(net, "x_embedder") else "img_in"),
        ("controlnet_mode_embedder", "context_embedder"),
    ):
        if hasattr(net, embedder):
            wiring.visit(getattr(net, embedder), wiring.layout.device(getattr(net, meets)))


_UNET_TRUNK = ("conv_in", "down_blocks", "mid_block", "up_blocks", "conv_norm_out", "conv_out")


def _unet(wiring: Wiring, unet: nn.Module) -> None:
    embeddings_device = wiring.layout.device(unet.get_submodule("time_embedding"))
    wiring.children(unet, meet_on=embeddings_device, free=_UNET_TRUNK)


def _unet_controlnet(wiring: Wiring, net: nn.Module) -> None:
    layout, heads = wiring.layout, ("controlnet_down_blocks", "controlnet_mid_block")
    wiring.children(
        net,
        meet_on=layout.device(net.get_submodule("time_embedding")),
        free=(*_UNET_TRUNK, *heads, "controlnet_cond_embedding"),
    )
    hint = net.get_submodule("controlnet_cond_embedding")
    wiring.visit(hint, layout.device(net.get_submodule("conv_in")))
    # Guess mode scales each residual by a tensor that it makes beside the mid block's output.
    scales_device = layout.device(net.get_submodule("mid_block.resnets")[-1])  # type: ignore[index]
    for head in (*net.get_submodule(heads[0]).children(), net.get_submodule(heads[1])):
        wiring.gathered[head] = scales_device


def _union_controlnet(wiring: Wiring, net: nn.Module) -> None:
    """Before its blocks, it mixes the outputs of several modules with a parameter of its own."""
    mixed = ("conv_in", "controlnet_cond_embedding", "transformer_layes", "spatial_ch_projs")
    devices = {d for name in mixed for d in wiring.layout.devices(net.get_submodule(name))}
    if devices != {net.get_parameter("task_embedding").device}:
        raise LookupError("They are apart, so it needs the general rule")
    _unet_controlnet(wiring, net)


def _up_block(wiring: Wiring, block: nn.Module) -> None:
    """Each layer's result is joined to a skip connection before the next resnet takes it."""
    wiring.children(block)
    resnets = list(block.get_submodule("resnets").children())
    for layer, following in zip(getattr(block, "attentions", resnets), resnets[1:], strict=False):
        wiring.visit(layer, wiring.layout.device(following))


def _spatial_transformer(wiring: Wiring, module: nn.Module) -> None:
    device = wiring.layout.device(module)
    wiring.inputs[module] = device  # the input is added to the output
    wiring.children(module, meet_on=device, free=("norm", "proj_in", "transformer_blocks"))


_FLOWS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(
        (
            "Sequential",
            "FluxTransformer2DModel",
            "Flux2Transformer2DModel",
            "QwenImageTransformer2DModel",
            "T5EncoderModel",
            "CLIPTextModelWithProjection",
            "CLIPEncoder",
            "AutoencoderKL",
            "AutoencoderKLFlux2",
            "Encoder",
            "Decoder",
            "DownEncoderBlock2D",
            "UpDecoderBlock2D",
            "UNetMidBlock2D",
            "DownBlock2D",
            "CrossAttnDownBlock2D",
            "UNetMidBlock2DCrossAttn",
        ),
        _chain,
    ),
    "T5Stack": _text_stack,
    **dict.fromkeys(("Qwen3Model", "Qwen3VLTextModel", "Qwen2_5_VLTextModel"), _text_stack),
    "CLIPTextModel": _clip,
    **dict.fromkeys(("FluxControlNetModel", "QwenImageControlNetModel"), _dit_controlnet),
    **dict.fromkeys(
        (
            "Krea2Transformer2DModel",
            "QwenImage21Transformer2DModel",
            "ZImageTransformer2DModel",
            "ZImageControlNetModel",
        ),
        _joined_streams,
    ),
    "UNet2DConditionModel": _unet,
    "ControlNetModel": _unet_controlnet,
    "ControlNetUnionModel": _union_controlnet,
    "UpBlock2D": _up_block,
    "CrossAttnUpBlock2D": _up_block,
    "Transformer2DModel": _spatial_transformer,
}
