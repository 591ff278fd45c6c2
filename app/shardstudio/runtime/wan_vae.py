"""Runs a VAE of Wan's design on one frame, without the work and the memory that a video needs."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardstudio.models.vae import scale_of
from shardstudio.runtime.network import Example
from shardstudio.runtime.shared_networks import AUTOENCODER


def _fuse(vae: Any) -> None:
    for half in (vae.encoder, vae.decoder):
        half.register_forward_pre_hook(_without_cache, with_kwargs=True)
    for layer in vae.modules():
        if hasattr(layer, "_padding"):
            layer.forward = functools.partial(_convolved, layer)
        elif hasattr(layer, "gamma"):
            layer.forward = functools.partial(_normed, layer)
        elif isinstance(layer, nn.Upsample):  # its own class goes by way of float32
            layer.forward = functools.partial(nn.Upsample.forward, layer)  # type: ignore[method-assign]


def _without_cache(half: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """It would keep every convolution's input for a next frame."""
    return args, kwargs | {"feat_cache": None}


def _convolved(layer: Any, frames: torch.Tensor) -> torch.Tensor:
    """The frames before the first are zeros, so only a kernel's last frame counts."""
    weight = layer.weight[:, :, -1] if layer.weight.dim() == frames.dim() else layer.weight
    stride, padding = layer.stride[-2:], (layer._padding[2], layer._padding[0])
    return nn.functional.conv2d(frames[:, :, 0], weight, layer.bias, stride, padding)[:, :, None]


def _normed(layer: Any, states: torch.Tensor) -> torch.Tensor:
    length = torch.linalg.vector_norm(states, dim=1, keepdim=True, dtype=torch.float32)
    return (states * (layer.scale / length.clamp_(min=1e-12)).to(states.dtype)).mul_(layer.gamma)


def _arguments(vae: Any, example: Example) -> dict[str, Any]:
    if example.subject.method == "encode":
        colours = vae.encoder.conv_in.in_channels
        return {"x": example.picture(colours, scale_of(vae.config))[:, :, None]}
    return {"z": example.picture(vae.config.z_dim, 1)[:, :, None]}


def _set_tiles(vae: Any, side: int) -> None:
    vae.tile_sample_min_height = vae.tile_sample_min_width = side
    vae.tile_sample_stride_height = vae.tile_sample_stride_width = side * 3 // 4


def vae_latents(vae: Any, normalised: torch.Tensor) -> torch.Tensor:
    """From (batch, channels, 1, height, width), without the frames."""
    mean, deviation = (
        normalised.new_tensor(vae.config[name])[:, None, None]
        for name in ("latents_mean", "latents_std")
    )
    return normalised[:, :, 0] * deviation + mean


NETWORK = replace(AUTOENCODER, arguments=_arguments, fuse=_fuse, set_tiles=_set_tiles)
