"""FLUX.1: dev and schnell, Fill, and Kontext."""

import math
import re
from types import MappingProxyType

from shardstudio.errors import ModelError
from shardstudio.models.family import (
    VAES,
    Config,
    Configs,
    Family,
    OpenTokenizer,
    Shapes,
    Variant,
    block_count,
    clip_tokenizer,
    controlnets,
    denoiser_shapes,
    shape_of,
    vae_scale,
)

_GUIDANCE = {"guidance_in.in_layer.weight", "time_text_embed.guidance_embedder.linear_1.weight"}
_POOLED = ("vector_in.in_layer", "time_text_embed.text_embedder.linear_1")  # FLUX.2 has none
_T5_TOKENIZER = OpenTokenizer(  # every T5 has the same vocabulary
    "T5Tokenizer",
    "google-t5/t5-small",
    ("tokenizer.json", "tokenizer_config.json"),
    {"model_max_length": 512},
)
_DEPTHS = {"num_layers": 19, "num_single_layers": 38}  # by default
_FLUX2_RATIOS = {"linear1": 9, "linear2": 4, "mlp_0": 6, "mlp_2": 3}
_VARIANTS = (
    Variant("kontext", "FLUX.1 Kontext", "flux-kontext", r"(?i)kontext"),
    Variant("dev", "FLUX.1 dev", "flux", r"(?i)flux[\W_]?1?[\W_]?(krea[\W_]?)?dev"),
)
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
    worker = "shardstudio.runtime.families.flux"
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
    open_tokenizers = MappingProxyType(
        {"tokenizer": clip_tokenizer(), "tokenizer_2": _T5_TOKENIZER}
    )
    lookalikes = MappingProxyType({"vae": r"sd.?3|stable.?diffusion.?3"})
    takes_controlnets = True

    def kind_of_folder(self, name: str, pipeline_class: str | None, denoiser: Config) -> str:
        _refuse_control_editions(denoiser)
        if takes_mask(denoiser):
            return "flux-fill"
        return "flux-kontext" if "Kontext" in str(pipeline_class) else "flux"

    def kinds_of_file(self, shapes: Shapes) -> tuple[str, ...]:
        names = denoiser_shapes(shapes)
        if not any(f"{layer}.weight" in names for layer in _POOLED) or not any(
            key.startswith(("single_blocks.", "single_transformer_blocks.")) for key in names
        ):
            return ()
        config = transformer_config(names)
        _refuse_control_editions(config)
        if takes_mask(config):
            return ("flux-fill",)
        # Kontext has the shapes of dev, so only its owner knows which of the two a file is.
        return ("flux", "flux-kontext") if config["guidance_embeds"] else ("flux",)

    def variants_of_file(self, shapes: Shapes) -> tuple[Variant, ...]:
        return _VARIANTS if len(self.kinds_of_file(shapes)) > 1 else ()

    def default_base(self, shapes: Shapes) -> str:
        return "flux-dev" if _GUIDANCE & denoiser_shapes(shapes).keys() else "flux-schnell"

    def denoiser_in_file(self, shapes: Shapes) -> Config:
        return transformer_config(denoiser_shapes(shapes))

    def lora_fits(self, updates: Shapes) -> bool:
        return has_flux_blocks(updates, _DEPTHS["num_layers"]) and not any(
            _is_flux2_layer(name, shape) for name, shape in updates.items()
        )

    def part_fault(self, component: str, configs: Configs) -> str | None:
        transformer, part = configs["transformer"], configs[component]
        if component == "vae":
            taken, given = transformer.get("in_channels", 64), 4 * part.get("latent_channels", 4)
            if takes_mask(transformer):  # also the masked picture, and each pixel of the mask
                given = 2 * given + 4 * vae_scale(part) ** 2
            what = f"{taken} channels and the VAE gives {given}. Use a Flux VAE, such as ae."
        elif component == "text_encoder":
            taken, given = transformer.get("pooled_projection_dim", 768), part["hidden_size"]
            what = f"a CLIP that is {taken} wide, and this one is {given}. Use clip_l."
        else:
            taken, given = transformer.get("joint_attention_dim", 4096), part["d_model"]
            what = f"a T5 that is {taken} wide, and this one is {given}. Use t5xxl."
        return None if taken == given else f"The transformer takes {what}"

    def check(self, configs: Configs) -> None:
        super().check(configs)
        transformer = configs["transformer"]
        rotated = sum(transformer.get("axes_dims_rope", (128,)))
        if (head := transformer.get("attention_head_dim", 128)) != rotated:
            raise ModelError(
                f"The transformer's heads are {head} wide, and its base's are {rotated}. Give a "
                "base with the same design."
            )
        _check_controlnets([configs[name] for name in controlnets(configs)], transformer)

    def scheduler(self, configs: Configs) -> tuple[str, Config]:
        is_dev = configs["transformer"]["guidance_embeds"]
        config = {"shift": 3.0, "use_dynamic_shifting": True} if is_dev else {"shift": 1.0}
        return "FlowMatchEulerDiscreteScheduler", config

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


def transformer_config(names: Shapes) -> Config:
    """From the shapes of a transformer or a ControlNet, with the original names or diffusers'."""
    width, inputs = shape_of(names, "img_in", "x_embedder")
    (head,) = shape_of(
        names, "double_blocks.0.img_attn.norm.query_norm", "transformer_blocks.0.attn.norm_q"
    )
    last = names.get("final_layer.linear.weight") or names.get("proj_out.weight", (inputs,))
    return {
        "in_channels": inputs,
        "out_channels": None if last[0] == inputs else last[0],
        "attention_head_dim": head,
        "num_attention_heads": width // head,
        "joint_attention_dim": shape_of(names, "txt_in", "context_embedder")[1],
        "pooled_projection_dim": shape_of(names, *_POOLED)[1],
        "num_layers": block_count(names, "double_blocks")
        or block_count(names, "transformer_blocks"),
        "num_single_layers": block_count(names, "single_blocks")
        or block_count(names, "single_transformer_blocks"),
        "guidance_embeds": bool(_GUIDANCE & names.keys()),
    }


def has_flux_blocks(updates: Shapes, most_double: int) -> bool:
    """Qwen-Image, SD3, AuraFlow and Hunyuan have like names, but more blocks or other layers."""
    text = "\n".join(updates)
    doubles = re.findall(r"(?<!single_)(?:double|transformer)_blocks_(\d{1,9})", text)
    is_other = re.search(
        r"attn[12]|transformer_blocks_\d+_(img|txt)_|_fc[12]|(put|up|down)_blocks|joint_",
        text,
    )
    has_blocks = re.search(r"(double|single|transformer)_blocks_", text)
    return bool(has_blocks) and not is_other and max(map(int, doubles), default=0) < most_double


def _is_flux2_layer(name: str, shape: tuple[int, ...]) -> bool:
    """Its MLPs are gated, so they are six times as wide going in and three times coming out."""
    if re.search(r"qkv_mlp_proj|linear_(in|out)$|stream_modulation", name):
        return True
    ratio = max(shape) / max(1, min(shape))
    return any(name.endswith(end) and ratio == own for end, own in _FLUX2_RATIOS.items())


def _refuse_control_editions(transformer: Config) -> None:
    inputs = transformer.get("in_channels", 64)
    if inputs == 2 * (transformer.get("out_channels") or inputs):
        raise ModelError(
            "The model is the Canny or Depth edition of Flux, which is not supported. Use a plain "
            "Flux model with a ControlNet."
        )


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
