"""The VAEs. Decoding mostly needs more memory than encoding."""

from collections.abc import Mapping
from typing import Any

from app.checkpoints import Part
from app.planning.graph import Count, Piece, Unit, conv, linear, norm, resnet

MAX_TILE = 512
SWATCHES, SWATCH_LATENTS = 6, 3  # a side of the colour card that previews are fitted on
PALETTE_LATENTS = SWATCHES * SWATCH_LATENTS


def tile_size(config: Mapping[str, Any]) -> int:
    return min(MAX_TILE, config.get("sample_size", MAX_TILE))


def autoencoder(part: Part, pixels: int) -> tuple[Unit, float]:
    """Its unit, and the most activations that are alive at once for so many pixels."""
    count = _tiny if part.class_name == "AutoencoderTiny" else _kl
    pieces, flops, activations = count(part.config)
    return Unit(pieces, flops * pixels), activations * pixels


def encoding_activations(part: Part, pixels: int) -> float:
    """Its first block holds five tensors of the picture's size."""
    if part.class_name == "AutoencoderTiny":
        return autoencoder(part, pixels)[1]
    return 5.0 * part.config["block_out_channels"][0] * pixels


def convolution_channels(part: Part, decodes: bool) -> float:
    """The input and output of the largest convolution, in values for each pixel."""
    if part.class_name == "AutoencoderTiny":
        return 2 * part.config.get("decoder_block_out_channels", [64])[0]
    # The decoder's last upsampler works at full size, with the second level's width.
    return 2 * max(part.config["block_out_channels"][: 2 if decodes else 1])


def _kl(config: Mapping[str, Any]) -> tuple[tuple[Piece, ...], float, float]:
    widths, latent = config["block_out_channels"], config.get("latent_channels", 4)
    depth, top = config.get("layers_per_block", 1), widths[-1]
    middle = 2 * resnet(top, top)
    if config.get("mid_block_add_attention", True):
        middle += norm(top) + 4 * linear(top, top)
    encoder = conv(3, widths[0]) + middle + norm(top) + conv(top, 2 * latent)
    decoder = conv(latent, top) + middle + norm(widths[0]) + conv(widths[0], 3)
    flops, peak = 4 * middle.matrices / 4 ** (len(widths) - 1), 0.0
    for level, width in enumerate(widths):
        share = 1 / 4**level
        below, above = widths[max(level - 1, 0)], widths[min(level + 1, len(widths) - 1)]
        down = resnet(below, width) + (depth - 1) * resnet(width, width)
        up = resnet(above, width) + depth * resnet(width, width)
        flops += 2 * share * (down + up).matrices
        encoder += down + (conv(width, width) if level < len(widths) - 1 else Count())
        decoder += up + (conv(width, width) if level else Count())
        # The block's input stays alive beside a resnet's tensors, or beside the upsampled ones.
        peak = max(
            peak, share * max(3 * above, above + 4 * width, (above + 9 * width) * bool(level))
        )
        flops += 8 * share * conv(width, width).matrices * bool(level)
    encoder_paths, decoder_paths = ["encoder"], ["decoder"]
    if config.get("use_quant_conv", True):
        encoder += conv(2 * latent, 2 * latent, 1)
        encoder_paths.append("quant_conv")
    if config.get("use_post_quant_conv", True):
        decoder += conv(latent, latent, 1)
        decoder_paths.append("post_quant_conv")
    pieces = (
        Piece("vae", tuple(encoder_paths), encoder),
        Piece("vae", tuple(decoder_paths), decoder),
    )
    return pieces, flops, peak


def _tiny(config: Mapping[str, Any]) -> tuple[tuple[Piece, ...], float, float]:
    width, latent = (
        config.get("decoder_block_out_channels", [64])[0],
        config.get("latent_channels", 4),
    )
    pieces, flops = [], 0.0
    for name, default, ends in (
        ("encoder", (1, 3, 3, 3), conv(3, width) + conv(width, latent)),
        ("decoder", (3, 3, 3, 1), conv(latent, width) + conv(width, 3)),
    ):
        blocks = config.get(f"num_{name}_blocks", default)
        count = ends + 3 * sum(blocks) * conv(width, width)
        pieces.append(
            Piece("vae", (name,), count + (len(blocks) - 1) * conv(width, width, bias=False))
        )
        flops += 14 * conv(width, width).matrices
    return tuple(pieces), flops, 4.0 * width
