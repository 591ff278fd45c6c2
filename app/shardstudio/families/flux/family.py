"""What a FLUX.1 model is made of, and which parts and LoRAs suit it."""

import math
import re
from types import MappingProxyType

from shardstudio.errors import ModelError
from shardstudio.families.flux import files
from shardstudio.families.flux.files import takes_mask
from shardstudio.models import bfl, clip, vae
from shardstudio.models.family import Configs, LoraRules, OpenTokenizer, Variant, controlnets
from shardstudio.models.shapes import Config, Shapes, denoiser_shapes

_T5_TOKENIZER = OpenTokenizer(  # every T5 has the same vocabulary
    "T5Tokenizer",
    "google-t5/t5-small",
    ("tokenizer.json", "tokenizer_config.json"),
    {"model_max_length": 512},
)
_DEPTHS = {"num_layers": 19, "num_single_layers": 38}  # by default
_FLUX2_RATIOS = {"linear1": 9, "linear2": 4, "mlp_0": 6, "mlp_2": 3}
_CONTROL_LORA_FIRST_LAYER = 3072, 128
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


class Flux(bfl.BflFamily):
    name = "flux"
    title = "Flux"
    full_title = "FLUX.1"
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
            "transformer": (files.TRANSFORMER,),
            "text_encoder": (clip.CLIP_L,),
            "text_encoder_2": (files.T5,),
            "vae": vae.VAES,
        }
    )
    controlnets = (files.CONTROLNET,)
    text_encoders = ("text_encoder", "text_encoder_2")
    tokenizers = ("tokenizer", "tokenizer_2")
    preloaded = ("diffusers.pipelines.flux.pipeline_flux_controlnet",)
    latent_channels = 16
    embeds_guidance = True
    has_early_residuals = True
    has_block_cache = True
    exchange_overlap = MappingProxyType(
        {"transformer_blocks": 0.2, "single_transformer_blocks": 0.52}
    )
    open_tokenizers = MappingProxyType(
        {"tokenizer": clip.open_tokenizer(), "tokenizer_2": _T5_TOKENIZER}
    )
    lookalikes = MappingProxyType({"vae": vae.LOOKALIKE})
    control_modes = ("canny", "tile", "depth", "blur", "pose", "gray", "low quality")
    lora_rules = LoraRules(
        # Many others have Flux's names and widths, but none has a modulation in each of just 38
        # single blocks.
        sure_mark=r"(?s)\A(?!.*blocks_38_).*single_\w*blocks_37_(modulation_lin|norm_linear) ",
        first_layer="x_embedder",
        modulation=r"blocks\.\d+\.norm1?(_context)?\.linear",
        divided=r"transformer_blocks\.|encoder\.block\.",
        divided_by_input=r"(proj_out|to_out\.0|to_add_out|net\.2|linear|\.o|\.wo)$",
    )

    def kind_of_folder(self, name: str, pipeline_class: str | None, denoiser: Config) -> str:
        files.refuse_control_editions(denoiser)
        if takes_mask(denoiser):
            return "flux-fill"
        return "flux-kontext" if "Kontext" in str(pipeline_class) else "flux"

    def kinds_of_file(self, shapes: Shapes) -> tuple[str, ...]:
        names = denoiser_shapes(shapes)
        if not files.is_transformer(names):
            return ()
        config = files.transformer_config(names)
        files.refuse_control_editions(config)
        if takes_mask(config):
            return ("flux-fill",)
        # Kontext has the shapes of dev, so only its owner knows which of the two a file is.
        return ("flux", "flux-kontext") if config["guidance_embeds"] else ("flux",)

    def variants_of_file(self, shapes: Shapes) -> tuple[Variant, ...]:
        return _VARIANTS if len(self.kinds_of_file(shapes)) > 1 else ()

    def default_base(self, shapes: Shapes) -> str:
        return "flux-dev" if files.has_guidance(denoiser_shapes(shapes)) else "flux-schnell"

    def kind_by_name(self, name: str) -> str | None:
        if re.search(r"klein|flux[._-]?2(?![a-z\d])", name):
            return None
        if "kontext" in name:
            return "flux-kontext"
        if not re.search("flux|schnell", name):
            return None
        return "flux-fill" if "fill" in name else "flux"

    def lora_fits(self, updates: Shapes) -> bool:
        return bfl.has_flux_blocks(updates, _DEPTHS["num_layers"]) and not any(
            _is_flux2_layer(name, shape) for name, shape in updates.items()
        )

    def lora_fault(self, updates: Shapes) -> str | None:
        firsts = (shape for key, shape in updates.items() if key.endswith(("img_in", "x_embedder")))
        if _CONTROL_LORA_FIRST_LAYER not in firsts:
            return None
        return (
            "is one of the Flux Control LoRAs (Canny and Depth), which are not supported. Use a "
            "ControlNet."
        )

    def part_fault(self, component: str, configs: Configs) -> str | None:
        transformer, part = configs["transformer"], configs[component]
        if component == "vae":
            taken, given = transformer.get("in_channels", 64), 4 * part.get("latent_channels", 4)
            if takes_mask(transformer):  # also the masked picture, and each pixel of the mask
                given = 2 * given + 4 * vae.scale_of(part) ** 2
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

    def controlnet_template(self, denoiser: Config) -> Config:
        return {key: denoiser[key] for key in denoiser.keys() & {"axes_dims_rope"}}

    def mode_count(self, controlnet: Config) -> int | None:
        return controlnet.get("num_mode")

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


def _is_flux2_layer(name: str, shape: tuple[int, ...]) -> bool:
    """Its MLPs are gated, so they are six times as wide going in and three times coming out."""
    if re.search(r"qkv_mlp_proj|linear_(in|out)$|stream_modulation", name):
        return True
    ratio = max(shape) / max(1, min(shape))
    return any(name.endswith(end) and ratio == own for end, own in _FLUX2_RATIOS.items())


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


FAMILY = Flux()
