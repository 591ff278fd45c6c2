"""klein's transformer and its VAE, as single files hold them."""

from shardstudio.models import bfl, vae
from shardstudio.models.network import Found, NetworkClass
from shardstudio.models.shapes import (
    Config,
    Shapes,
    denoiser_prefix,
    denoiser_shapes,
    with_layer,
)

_MARKS = {f"double_stream_modulation_img.{name}.weight" for name in ("lin", "linear")}
_VAE_LAYERS = {"quant_conv": "encoder.quant_conv", "post_quant_conv": "decoder.post_quant_conv"}
_DECODER_WIDTHS = "decoder_block_out_channels"


def is_transformer(names: Shapes) -> bool:
    return bool(_MARKS & names.keys())


def _find_transformer(shapes: Shapes) -> Found:
    if is_transformer(names := denoiser_shapes(shapes)):
        yield denoiser_prefix(shapes), bfl.transformer_config(names)


def _find_vae(shapes: Shapes) -> Found:
    for prefix, names in with_layer(vae.FIRST_RESNET, shapes):
        if "bn.running_mean" not in names:
            continue
        config = dict(vae.config_of(names))
        levels = range(len(config["block_out_channels"]))
        # The original code numbers the decoder's levels from the finest, and diffusers in turn.
        if "encoder.down.0.block.0.conv1.weight" in names:
            ups = [f"up.{level}.block" for level in levels]
        else:
            ups = [f"up_blocks.{level}.resnets" for level in reversed(levels)]
        widths = [names[f"decoder.{up}.0.conv1.weight"][0] for up in ups]
        if widths != config["block_out_channels"]:
            config[_DECODER_WIDTHS] = widths
        yield prefix, config


def _vae_settings(template: Config, told: Config) -> Config:
    """The template may have a small decoder where the file has not."""
    return {key: value for key, value in template.items() if key != _DECODER_WIDTHS} | dict(told)


TRANSFORMER = NetworkClass(
    "Flux2Transformer2DModel",
    _find_transformer,
    (bfl.original, bfl.onetrainer_lora),
    swapped_halves=bfl.SWAPPED,
    quantised_releases=bfl.RELEASES,
    blocks=bfl.BLOCKS,
)
VAE = NetworkClass(
    "AutoencoderKLFlux2",
    _find_vae,
    (vae.original, lambda path, layout: _VAE_LAYERS.get(path)),
    settings=_vae_settings,
)
