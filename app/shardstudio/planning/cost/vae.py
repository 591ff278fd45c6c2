"""What the VAE needs for a request: to encode its pictures, and to decode the result."""

import math
from collections.abc import Mapping
from typing import Any

from shardstudio.checkpoints import Stack
from shardstudio.planning.cost.graph import Size, TokenShare, Workload
from shardstudio.planning.cost.profile import Amount, Profile, StackProfiles, largest
from shardstudio.planning.cost.step import unit_of

MAX_TILE = 512
SWATCHES, SWATCH_LATENTS = 6, 3  # a side of the colour card that previews are fitted on


def tile_size(config: Mapping[str, Any]) -> int:
    return min(MAX_TILE, config.get("sample_size", MAX_TILE))


def band_margin(class_name: str, config: Mapping[str, Any]) -> int | None:
    """The rows of latents that the convolutions reach across, or None if it is too small to share.

    A block's convolutions reach a row each, and each further block has twice the rows.
    """
    if class_name == "AutoencoderTiny" or config.get("attn_scales"):
        return None
    convolutions = 2 * (config.get("num_res_blocks", config.get("layers_per_block", 1)) + 1)
    return 2 * convolutions + 2


class Passes:
    """The pictures that go through one half of the VAE, one after another."""

    def __init__(
        self, stack: Stack, profile: Profile, sizes: list[Size], share: TokenShare
    ) -> None:
        vae = stack.networks["vae"]
        margin = band_margin(vae.class_name, vae.config) if share.neighbours else None

        def tokens(width: int, height: int) -> tuple[int, int]:
            """Of the picture, and of this rank's band."""
            rows, columns = (math.ceil(side / stack.vae_scale) for side in (height, width))
            if margin is None:
                return rows * columns, rows * columns
            band = min(rows, math.ceil(share.part * rows) + 1 + share.neighbours * margin)
            return rows * columns, band * columns

        tile = tile_size(vae.config)
        self._whole = [tokens(width, height) for width, height in sizes]
        tiles = [tokens(min(width, tile), min(height, tile)) for width, height in sizes]
        self.pixels = max((width * height for width, height in sizes), default=0)
        # Each of these is by whether it works in tiles.
        most = {
            tiled: max((band for _, band in counts), default=0)
            for tiled, counts in ((False, self._whole), (True, tiles))
        }
        self.peak_bytes = {tiled: largest(profile.peak_bytes, n) for tiled, n in most.items()}
        self.convolution_bytes = {
            tiled: largest(profile.convolution_bytes, n) for tiled, n in most.items()
        }
        self.unit = unit_of("vae", profile.units[0], self._total)

    def _total(self, amount: Amount) -> float:
        """The attention, which is all that is quadratic, runs whole on every rank."""
        linear = amount._replace(square=0)
        return sum(linear.at(band) + amount.square * whole**2 for whole, band in self._whole)


def encoded(stack: Stack, profiles: StackProfiles, work: Workload) -> list[Size]:
    """The sizes of the pictures that it encodes."""
    takes_latents = any(not net.takes_pixels for net in profiles.controlnets.values())
    full_size = work.encodes + (work.controls if takes_latents else 0)
    sizes = [(work.width, work.height)] * full_size + list(work.references)
    if work.previews:
        side = SWATCHES * SWATCH_LATENTS * stack.vae_scale
        sizes.append((side, side))
    return sizes
