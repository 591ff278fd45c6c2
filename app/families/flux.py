"""FLUX.1: dev and schnell, Fill, and Kontext."""

import math
from types import MappingProxyType

from app.errors import ModelError
from app.families.family import (
    VAES,
    Config,
    Configs,
    Family,
    Shapes,
    block_count,
    controlnets,
    denoiser_shapes,
    vae_scale,
)

_GUIDANCE = "guidance_in.in_layer.weight"
_DEPTHS = {"num_layers": 19, "num_single_layers": 38}  # by default
_BLOCKS_DIFFER = "they have different numbers of blocks, so residuals would be dropped"
_MUST_AGREE = {
    "conditioning_embedding_channels": "an XLabs net takes pixels and the others latents",
    "num_layers": _BLOCKS_DIFFER,
    "num_single_layers": _BLOCKS_DIFFER,
    "guidance_embeds": "only one of them takes guidance",
}


class Flux(Family):
    name = "flux"
    title = "Flux"
    worker = "app.worker.families.flux"
    kinds = MappingProxyType(
        {
            "flux": "a Flux model",
            "flux-fill": "a Flux Fill model",
            "flux-kontext": "a Flux Kontext model",
        }
    )
    also_serves_as = MappingProxyType({"flux-kontext": "flux"})
    networks = MappingProxyType(
        {
            "transformer": ("FluxTransformer2DModel",),
            "text_encoder": ("CLIPTextModel",),
            "text_encoder_2": ("T5EncoderModel",),
            "vae": VAES,
        }
    )
    denoiser = "transformer"
    text_encoders = ("text_encoder", "text_encoder_2")
    tokenizers = ("tokenizer", "tokenizer_2")
    half_precision = "bfloat16"
    has_block_cache = True
    exchange_overlap = MappingProxyType(
        {"transformer_blocks": 0.36, "single_transformer_blocks": 0.58}
    )
    loads_part_of_a_wrong_lora = True
    text_encoders_without_loras = ("text_encoder_2",)
    takes_controlnets = True

    def kind_of_folder(self, pipeline_class: str | None, denoiser: Config) -> str:
        if takes_mask(denoiser):
            return "flux-fill"
        return "flux-kontext" if "Kontext" in str(pipeline_class) else "flux"

    def kinds_of_file(self, shapes: Shapes) -> tuple[str, ...]:
        names = denoiser_shapes(shapes)
        if not {"img_in.weight", "single_blocks.0.modulation.lin.weight"} <= names.keys():
            return ()
        if takes_mask(self.networks_in_file(shapes)["transformer"]):
            return ("flux-fill",)
        # Kontext has the shapes of dev, so only its owner knows which of the two a file is.
        return ("flux", "flux-kontext") if _GUIDANCE in names else ("flux",)

    def default_base(self, shapes: Shapes) -> str:
        return "flux-dev" if _GUIDANCE in denoiser_shapes(shapes) else "flux-schnell"

    def networks_in_file(self, shapes: Shapes) -> Configs:
        names = denoiser_shapes(shapes)
        inputs = names["img_in.weight"][-1]
        outputs = names.get("final_layer.linear.weight", (inputs,))[0]
        return {
            "transformer": {
                "in_channels": inputs,
                "out_channels": None if outputs == inputs else outputs,
                "num_layers": block_count(names, "double_blocks"),
                "num_single_layers": block_count(names, "single_blocks"),
                "guidance_embeds": _GUIDANCE in names,
            }
        }

    def check(self, configs: Configs) -> None:
        transformer, vae = configs["transformer"], configs["vae"]
        channels, packed = transformer.get("in_channels", 64), 4 * vae.get("latent_channels", 4)
        # Fill also takes the masked picture's latents, and a value for each pixel of the mask.
        given = 2 * packed + 4 * vae_scale(vae) ** 2 if takes_mask(transformer) else packed
        if channels != given:
            raise ModelError(
                f"The transformer takes {channels} channels and the VAE gives {given}. Use a Flux "
                "VAE. The Canny and Depth editions of Flux are not supported: use a plain Flux "
                "model with a ControlNet."
            )
        _check_controlnets([configs[name] for name in controlnets(configs)], transformer)

    def size_multiple(self, configs: Configs) -> int:
        return 2 * vae_scale(configs["vae"])

    def text_tokens(self, configs: Configs) -> int:
        # schnell, which has no guidance embedding, was trained on half as many.
        trained = 512 if configs["transformer"].get("guidance_embeds") else 256
        return int(min(trained, configs["tokenizer_2"].get("model_max_length", 512)))

    def trimmed(self, configs: Configs) -> Configs:
        changes = {}
        for name in controlnets(configs):
            net = _DEPTHS | dict(configs[name])
            # Single blocks follow the others, and each block of an XLabs net takes its turn.
            key = "num_single_layers" if net["num_single_layers"] else "num_layers"
            takers = configs["transformer"].get(key, _DEPTHS[key])
            if net[key] and takers and not net.get("conditioning_embedding_channels"):
                # Each residual serves a run of blocks, and the runs may cover them early.
                changes[name] = {key: math.ceil(takers / math.ceil(takers / net[key]))}
        return changes

    def head_counts(self, configs: Configs) -> tuple[int, ...]:
        names = ("transformer", *controlnets(configs))
        return tuple(configs[name].get("num_attention_heads", 24) for name in names)

    def divided(self, configs: Configs, ranks: int) -> frozenset[str]:
        names, t5 = {"transformer", *controlnets(configs)}, configs["text_encoder_2"]
        if t5["num_heads"] % ranks == 0 and t5["d_ff"] % ranks == 0:
            names.add("text_encoder_2")
        return frozenset(names)


def takes_mask(transformer: Config) -> bool:
    """Fill does. The Canny and Depth editions take exactly twice what they give."""
    inputs = transformer.get("in_channels", 64)
    return inputs > 2 * (transformer.get("out_channels") or inputs)


def _shape(config: Config) -> tuple[int, ...]:
    width = config.get("num_attention_heads", 24) * config.get("attention_head_dim", 128)
    return width, config.get("in_channels", 64), config.get("joint_attention_dim", 4096)


def _check_controlnets(nets: list[Config], transformer: Config) -> None:
    if any(_shape(net) != _shape(transformer) for net in nets):
        raise ModelError(
            "The ControlNet was made for a Flux model of another size. Choose both from the "
            "same family; the demo ControlNet goes only with the demo model."
        )
    for key, fault in _MUST_AGREE.items():
        if any(net.get(key) != nets[0].get(key) for net in nets):
            raise ModelError(
                f"These two ControlNets cannot be mixed: {fault}. Use one Union ControlNet for "
                "both controls."
            )
