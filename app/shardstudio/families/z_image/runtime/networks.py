"""How Z-Image's transformer and its ControlNets are fused, traced and cut."""

import functools
from typing import Any

import diffusers
import torch
from diffusers.models.normalization import RMSNorm
from diffusers.models.transformers.transformer_z_image import SEQ_MULTI_OF
from torch import nn

from shardstudio.routing.containers import map_tensors
from shardstudio.routing.seams import RESIDUALS
from shardstudio.runtime import qwen_text, shared_networks
from shardstudio.runtime.attention import Processor, projected, rotations_of
from shardstudio.runtime.network import (
    Cut,
    Example,
    Modules,
    Network,
    TokenRow,
    Units,
    block_units,
    swap_layers,
)

_PATCH = 2


class _Processor(Processor):
    def __call__(
        self,
        attn: Any,
        states: Any,
        encoder_hidden_states: None,
        attention_mask: Any,
        freqs_cis: Any,
    ) -> Any:
        (rotations,) = freqs_cis  # of a batch of one, whose mask hides nothing

        def make(kind: str) -> torch.Tensor:
            return projected(attn, kind, states, rotations)

        travelling = self.send(make)
        attended = self.attend(make("q"), travelling)
        del travelling
        return attn.to_out[0](attended)


def _fused_norm(stock: Any) -> nn.Module:
    norm = nn.RMSNorm(stock.dim, stock.eps, elementwise_affine=False)
    norm.weight = stock.weight
    return norm


def _rotations(config: Any, ids: torch.Tensor) -> torch.Tensor:
    """diffusers looks them up in tables, which it moves to whichever card asks."""
    angles = []
    for positions, width in zip(ids.T, config.axes_dims, strict=True):
        columns = torch.arange(0, width, 2, dtype=torch.float64, device=ids.device)
        angles.append((positions[:, None] / config.rope_theta ** (columns / width)).float())
    joined = torch.cat(angles, dim=1)
    return rotations_of(joined.cos(), joined.sin())


def _fuse_blocks(model: Any) -> None:
    swap_layers(model, RMSNorm, _fused_norm)
    for layer in model.modules():
        if hasattr(layer, "processor"):
            layer.set_processor(_Processor())


def _fuse(model: Any) -> None:
    _fuse_blocks(model)
    model.rope_embedder = functools.partial(_rotations, model.config)


def lend(transformer: Any, net: Any) -> None:
    """A ControlNet calls the transformer's first layers, which stay where they are placed."""
    device = next(net.control_all_x_embedder.parameters()).device

    def lent(module: nn.Module) -> Any:
        return lambda *args: module(*map_tensors(to_the_lender, args)).to(device)

    def to_the_lender(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(transformer.x_pad_token.device)

    borrowed = {
        "t_scale": transformer.t_scale,
        "rope_embedder": transformer.rope_embedder,
        "t_embedder": lent(transformer.t_embedder),
        "cap_embedder": lent(transformer.cap_embedder),
        "all_x_embedder": {key: lent(own) for key, own in transformer.all_x_embedder.items()},
        "noise_refiner": [*map(lent, transformer.noise_refiner)],
        "context_refiner": [*map(lent, transformer.context_refiner)],
    }
    for name in ("x_pad_token", "cap_pad_token"):
        token = getattr(transformer, name)
        token = token if token.device == device else token.cpu().to(device)  # on no unchecked link
        borrowed[name] = nn.Parameter(token, requires_grad=False)
    for name, value in borrowed.items():
        delattr(net, name)
        setattr(net, name, value)


def _with_refiners(
    model: Any, stem: tuple[str, ...], refiners: tuple[str, ...], layers: str
) -> Units:
    """Their results meet beside the stem, so there is no place to cut before the layers."""
    units = block_units(model, layers)
    units[0][:0] = [Modules(stem), *(block for (block,) in block_units(model, *refiners))]
    return units


def _units(model: Any) -> Units:
    stem = *(f"all_x_embedder.{key}" for key in model.all_x_embedder), "t_embedder", "cap_embedder"
    units = _with_refiners(model, stem, ("noise_refiner", "context_refiner"), "layers")
    units[-1].append(Modules(tuple(f"all_final_layer.{key}" for key in model.all_final_layer)))
    return units


def _latents(channels: int, example: Example) -> list[torch.Tensor]:
    return [example.floats(channels, 1, example.rows * _PATCH, example.columns * _PATCH)]


def _arguments(model: Any, example: Example) -> dict[str, Any]:
    config, text = model.config, example.subject.text_tokens
    arguments: dict[str, Any] = {
        "x": _latents(config.in_channels, example),
        "t": example.floats(1, dtype=torch.float32),
        "cap_feats": [example.floats(text, config.cap_feat_dim)],
    }
    tokens = example.tokens + text + -text % SEQ_MULTI_OF
    for name in example.subject.residuals:  # the planner knows which blocks really get one
        arguments[name] = {n: example.floats(1, tokens, config.dim) for n in range(config.n_layers)}
    return arguments


def _controlnet_units(net: Any) -> Units:
    stem = tuple(f"control_all_x_embedder.{key}" for key in net.control_all_x_embedder)
    return _with_refiners(net, stem, ("control_noise_refiner",), "control_layers")


def _controlnet_arguments(net: Any, example: Example) -> dict[str, Any]:
    """It needs a transformer's first layers, whose work is then counted as its own."""
    config = net.config
    shared = {key: config[key] for key in ("dim", "n_heads", "n_kv_heads", "n_refiner_layers")}
    with torch.device("meta"):
        axes = [config.dim // config.n_heads - 4, 2, 2]
        transformer = diffusers.ZImageTransformer2DModel(**shared, n_layers=0, axes_dims=axes)
    _fuse(transformer.type(getattr(torch, example.subject.dtype)))
    lend(transformer, net)
    control = _latents(config.control_in_dim, example)
    return _arguments(transformer, example) | {"control_context": control}


# A ControlNet adds to the picture between the refiners, so each of those is joined again.
_ROW = TokenRow(
    (
        Cut(r"noise_refiner\.\d+|layers\.0", (0,)),
        Cut(r"(noise_refiner|layers)\.\d+", by_token={2: 1}),
    ),
    joined=r"noise_refiner\.\d+|all_final_layer\.[^.]+",
)


def _controlnet_row(net: Any) -> TokenRow:
    """Its own blocks take the transformer's states second. Release 1's refiners are plain ones."""
    own = r"control_(noise_refiner|layers)" if net.add_control_noise_refiner else "control_layers"
    cuts = [
        Cut(r"control_(noise_refiner|layers)\.0", (0,)),
        Cut(rf"{own}\.\d+", by_token={1: 1, 3: 1}),
    ]
    if not net.add_control_noise_refiner:
        cuts.append(Cut(r"control_noise_refiner\.\d+", by_token={2: 1}))
    return TokenRow(tuple(cuts), rf"control_noise_refiner\.{len(net.control_noise_refiner) - 1}")


NETWORKS = {
    **qwen_text.NETWORKS,
    **shared_networks.NETWORKS,
    "ZImageTransformer2DModel": Network(
        _units, _arguments, patch=lambda model: _PATCH, fuse=_fuse, token_row=lambda model: _ROW
    ),
    "ZImageControlNetModel": Network(
        _controlnet_units,
        _controlnet_arguments,
        patch=lambda net: _PATCH,
        fuse=_fuse_blocks,
        token_row=_controlnet_row,
        residual_name=lambda layer: RESIDUALS,
    ),
}
