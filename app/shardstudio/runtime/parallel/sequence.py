"""Each rank holds the whole model, and runs a share of the tokens and of the VAE's rows."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardstudio.checkpoints import Stack
from shardstudio.planning.cost.vae import band_margin
from shardstudio.planning.plan import dealt, own_part
from shardstudio.runtime.families import network_of
from shardstudio.runtime.parallel import Hooks
from shardstudio.runtime.parallel.peers import Peers
from shardstudio.runtime.parallel.tokens import TokenSplit


class ShareOfTokens(Hooks):
    def install(self, stack: Stack, models: Mapping[str, Any]) -> None:
        split = TokenSplit(self.peers)
        for name in (stack.denoiser, *stack.controlnets):
            network = network_of(stack.networks[name].class_name)
            split.install(models[name], network.token_row(models[name]))
        _share_vae(models["vae"], stack.vae_scale, self.peers)


def _share_vae(vae: Any, scale: int, peers: Peers) -> None:
    if (margin := band_margin(type(vae).__name__, vae.config)) is None:
        return
    encoder, decoder = vae.encoder, vae.decoder
    Bands(peers, margin, scale).install(
        encoder.conv_in, encoder.down_blocks[-1], encoder.down_blocks
    )
    normed = nn.ModuleList([decoder.up_blocks, getattr(decoder, "conv_norm_out", nn.Identity())])
    Bands(peers, margin, 1).install(decoder.up_blocks[0], decoder.conv_out, normed)


class Bands:
    """Shares a VAE's work: each rank runs a band of the picture's rows, counted in latents.

    Unlike tiles, this gives the picture of one card. A band has a margin as wide as the
    convolutions reach, which is cut off afterwards, and each group norm takes its statistics from
    all of the bands. The VAE's middle, with its attention, is small and runs whole on every rank.
    """

    def __init__(self, peers: Peers, margin: int, input_scale: int) -> None:
        self._peers, self._margin, self._input_scale = peers, margin, input_scale
        self._rows: list[int] = []  # by rank; empty if there are too few to share
        self._band = self._own = slice(0)

    def install(self, first: nn.Module, last: nn.Module, normed: nn.Module) -> None:
        first.register_forward_pre_hook(self._cut)
        last.register_forward_hook(self._join)
        for norm in normed.modules():
            if isinstance(norm, nn.GroupNorm):
                norm.forward = functools.partial(self._norm, norm, norm.forward)  # type: ignore[method-assign]

    def _cut(self, module: nn.Module, args: Any) -> Any:
        whole, *others = args
        scale = self._input_scale
        rows = whole.shape[-2] // scale
        self._rows = dealt(rows, self._peers.shares) if rows >= self._peers.count else []
        if not self._rows:
            return None
        own = self._own = own_part(self._rows, self._peers.rank)
        band = self._band = slice(
            max(0, own.start - self._margin), min(rows, own.stop + self._margin)
        )
        return whole[..., band.start * scale : band.stop * scale, :].contiguous(), *others

    def _without_margin(self, band: torch.Tensor) -> torch.Tensor:
        scale = band.shape[-2] // (self._band.stop - self._band.start)
        start, rows = self._own.start - self._band.start, self._own.stop - self._own.start
        return band.narrow(-2, start * scale, rows * scale)

    def _join(self, module: nn.Module, args: Any, band: torch.Tensor) -> torch.Tensor:
        if not self._rows:
            return band
        own = self._without_margin(band)
        scale = own.shape[-2] // self._rows[self._peers.rank]
        counts = [rows * scale for rows in self._rows]
        return self._peers.start_gathering(own, counts, dim=own.dim() - 2).result().contiguous()

    def _norm(self, norm: nn.GroupNorm, forward: Any, band: torch.Tensor) -> torch.Tensor:
        if not self._rows:
            return forward(band)
        # Row by row, so that no wide copy of the band is made, and rounding errors average out.
        # A variance could overflow float16, where its root cannot.
        by_row = torch.stack(torch.std_mean(self._without_margin(band), dim=3, correction=0))
        deviations, means = by_row.double().view(2, norm.num_groups, -1)
        moments = torch.stack([means.mean(dim=1), (deviations**2 + means**2).mean(dim=1)])
        mean, square = self._peers.sum(moments * self._rows[self._peers.rank] / sum(self._rows))
        channels = norm.num_channels // norm.num_groups
        mean, variance = (
            values.float()[:, None].expand(-1, channels).flatten()
            for values in (mean, (square - mean**2).clamp(min=0))
        )
        # A batch norm applies given statistics in one kernel, and computes in float32.
        weight, bias = norm.weight.float(), norm.bias.float()
        return nn.functional.batch_norm(band, mean, variance, weight, bias, eps=norm.eps)
