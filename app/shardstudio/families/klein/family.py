"""What a klein model is made of, and which parts and LoRAs suit it."""

import re
from types import MappingProxyType

from shardstudio.errors import ModelError
from shardstudio.families.klein import files
from shardstudio.models import bfl, names, qwen_text
from shardstudio.models.family import Configs, LoraRules, Variant
from shardstudio.models.shapes import Config, Shapes, denoiser_shapes

TEXT_LAYERS = (9, 18, 27)  # whose outputs, side by side, are the prompt's embedding
# One more than it reads, since a model's last hidden state has been through the final norm.
_LOADED_LAYERS = max(TEXT_LAYERS) + 1
_TEXT_WIDTH_4B = 7680
_MOST_BLOCKS = 8, 24  # double and single
_PIPELINE_CLASSES = ("Flux2KleinPipeline", "Flux2KleinInpaintPipeline")
_KV = Variant(
    "kv",
    "klein KV",
    "flux2",
    names.word("(?<!q)kv(cache)?"),
    refusal="That variant attends to its pictures in another way, which is not supported. "
    "Use a plain klein model, such as klein-9b.",
)
_VARIANTS = (
    _KV,
    Variant(
        "base",
        "klein base",
        "flux2",
        # A model that is "distilled from base" is distilled.
        rf"{names.START}(?i:(un|de|no[nt]?)[\W_]?distill)|^(?!.*(?i:distill)).*"
        + names.word("base"),
        {"is_distilled": False},
    ),
    Variant("distilled", "distilled klein", "flux2", r"(?i)distill", {"is_distilled": True}),
)


class Klein(bfl.BflFamily):
    name = "klein"
    title = full_title = "FLUX.2 klein"
    kinds = MappingProxyType({"flux2": "a FLUX.2 klein model"})
    networks = MappingProxyType(
        {
            "transformer": (files.TRANSFORMER,),
            "text_encoder": (qwen_text.QWEN3_WITH_HEAD, qwen_text.QWEN3),
            "vae": (files.VAE,),
        }
    )
    text_encoders = ("text_encoder",)
    tokenizers = ("tokenizer",)
    pipeline_options = ("is_distilled",)
    exchange_overlap = MappingProxyType(
        {"transformer_blocks": 0.18, "single_transformer_blocks": 0.06}
    )
    latent_channels = 32
    text_widths = (2560, 4096)
    lookalikes = MappingProxyType({"text_encoder": qwen_text.QWEN3_LOOKALIKE})
    lora_rules = LoraRules(r"(linear1|qkv_mlp_proj) \((27648, 3072|36864, 4096)\)", "x_embedder")

    def kind_of_folder(self, name: str, pipeline_class: str | None, denoiser: Config) -> str:
        # The KV variant has the same networks, but was trained to attend in another way.
        if pipeline_class not in (None, *_PIPELINE_CLASSES):
            raise ModelError(
                f"The model is made for a {pipeline_class}, which is not supported. Use a plain "
                "klein model, such as klein-4b or klein-9b."
            )
        if re.search(_KV.in_name, name):  # its index may name the plain pipeline
            raise ModelError(
                f"{name} is taken as {_KV.title}, by its name. {_KV.refusal} If that is wrong, "
                "give the folder another name."
            )
        return "flux2"

    def kinds_of_file(self, shapes: Shapes) -> tuple[str, ...]:
        return ("flux2",) if files.is_transformer(denoiser_shapes(shapes)) else ()

    def kind_by_name(self, name: str) -> str | None:
        return "flux2" if re.search(r"klein|flux[._-]?2(?![a-z\d])", name) else None

    def default_base(self, shapes: Shapes) -> str:
        text_width = bfl.transformer_config(denoiser_shapes(shapes))["joint_attention_dim"]
        return "klein-4b" if text_width == _TEXT_WIDTH_4B else "klein-9b"

    def variants_of_file(self, shapes: Shapes) -> tuple[Variant, ...]:
        return _VARIANTS

    def lora_fits(self, updates: Shapes) -> bool:
        text = "\n".join(updates)
        singles = map(int, re.findall(r"single_(?:transformer_)?blocks_(\d{1,9})", text))
        of_flux1 = r"single\w+_to_[qkv]$|proj_mlp|_net_|_\d+_(norm|\w*mod)\w*_lin|processor"
        return (
            bfl.has_flux_blocks(updates, _MOST_BLOCKS[0])
            and max(singles, default=0) < _MOST_BLOCKS[1]
            and not re.search(of_flux1, text, re.MULTILINE)
        )

    def part_fault(self, component: str, configs: Configs) -> str | None:
        transformer, part = configs["transformer"], configs[component]
        if component == "vae":
            channels, packed = (
                transformer.get("in_channels", 128),
                4 * part.get("latent_channels", 32),
            )
            if channels == packed:
                return None
            return (
                f"The transformer takes {channels} channels and the VAE gives {packed}. Use the "
                "model's own VAE."
            )
        width = len(TEXT_LAYERS) * part["hidden_size"]
        is_deep_enough = part["num_hidden_layers"] >= max(TEXT_LAYERS)
        if is_deep_enough and transformer.get("joint_attention_dim") == width:
            return None
        return (
            "The transformer was made for another text encoder. klein 4B needs Qwen3 4B, and "
            "klein 9B needs Qwen3 8B; FLUX.2 dev is not supported."
        )

    def scheduler(self, configs: Configs) -> tuple[str, Config]:
        return "FlowMatchEulerDiscreteScheduler", {"shift": 3.0, "use_dynamic_shifting": True}

    def text_tokens(self, configs: Configs) -> int:
        return int(min(512, configs["tokenizer"].get("model_max_length", 512)))

    def as_loaded(self, component: str, class_name: str, config: Config) -> tuple[str, Config]:
        """The text encoder is a language model, whose head and last layers are never read."""
        if component != "text_encoder":
            return class_name, config
        layers = min(_LOADED_LAYERS, config.get("num_hidden_layers", 0))
        shortened = {**config, "num_hidden_layers": layers, "use_cache": False}
        if config.get("layer_types"):
            shortened["layer_types"] = config["layer_types"][:layers]
        return qwen_text.QWEN3.name, shortened


FAMILY = Klein()
