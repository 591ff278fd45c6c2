"""What the VAE needs for a request: to encode its pictures, and to decode the result."""

from collections.abc import Mapping
from typing import Any

from app.checkpoints import Stack
from app.planning.graph import Size, Workload
from app.planning.profile import Profile, largest
from app.planning.step import token_count, unit_of
from app.planning.subjects import StackProfiles

MAX_TILE = 512
SWATCHES, SWATCH_LATENTS = 6, 3  # a side of the colour card that previews are fitted on


def tile_size(config: Mapping[str, Any]) -> int:
    return min(MAX_TILE, config.get("sample_size", MAX_TILE))


class Passes:
    """The pictures that go through one half of the VAE, one after another."""

    def __init__(self, stack: Stack, profile: Profile, sizes: list[Size]) -> None:
        def tokens(width: int, height: int) -> int:
            return token_count([(width, height)], stack.vae_scale)

        tile = tile_size(stack.networks["vae"].config)
        whole = [tokens(width, height) for width, height in sizes]
        tiles = [tokens(min(width, tile), min(height, tile)) for width, height in sizes]
        self.flops = sum(unit.flops.at(count) for unit in profile.units for count in whole)
        self.pixels = max((width * height for width, height in sizes), default=0)
        # Each of these is by whether it works in tiles.
        most = {False: max(whole, default=0), True: max(tiles, default=0)}
        self.peak_bytes = {tiled: largest(profile.peak_bytes, n) for tiled, n in most.items()}
        self.convolution_bytes = {
            tiled: largest(profile.convolution_bytes, n) for tiled, n in most.items()
        }


class Vae:
    def __init__(self, stack: Stack, profiles: StackProfiles, work: Workload) -> None:
        self.encoding = Passes(stack, profiles.encoding, _encoded(stack, profiles, work))
        self.decoding = Passes(stack, profiles.decoding, [(work.width, work.height)])
        (traced,) = profiles.decoding.units
        self.unit = unit_of("vae", traced, self.encoding.flops + self.decoding.flops)


def _encoded(stack: Stack, profiles: StackProfiles, work: Workload) -> list[Size]:
    takes_latents = any(not net.takes_pixels for net in profiles.controlnets.values())
    full_size = work.encodes + work.controls * takes_latents
    sizes = [(work.width, work.height)] * full_size + list(work.references)
    if work.previews:
        side = SWATCHES * SWATCH_LATENTS * stack.vae_scale
        sizes.append((side, side))
    return sizes
