"""What a Krea 2 model is made of, and which parts and LoRAs suit it."""

import re
from types import MappingProxyType

from shardstudio.families.krea import files
from shardstudio.models import names, qwen_text, wan_vae
from shardstudio.models.family import Configs, LoraRules, Variant
from shardstudio.models.shapes import Config, Shapes, denoiser_shapes

_RAW = rf"^(?!.*(?i:turbo)).*{names.word('raw|base')}"
_VARIANTS = (
    Variant("raw", "Krea 2 Raw", "krea", _RAW, {"is_distilled": False}),
    Variant("turbo", "Krea 2 Turbo", "krea", r"(?i)turbo", {"is_distilled": True}),
)
_OWN_LAYERS = r"(txt|text_)fusion_|blocks_\d+_(attn_(w[qkvo]|(to_)?gate)|(ff|mlp)_(gate|up|down))\b"
_NARROW_KEYS = r"_attn_to_[kv] \(1536, 6144\)"
_WIDTH = 6144


class Krea(qwen_text.QwenTextFamily):
    name = "krea"
    title = full_title = "Krea 2"
    kinds = MappingProxyType({"krea": "a Krea 2 model"})
    networks = MappingProxyType(
        {
            "transformer": (files.TRANSFORMER,),
            "text_encoder": (
                qwen_text.QWEN3_VL_TEXT,
                qwen_text.QWEN3_VL,
                qwen_text.QWEN3_VL_WITH_HEAD,
            ),
            "vae": (wan_vae.QWEN_IMAGE,),
        }
    )
    pipeline_options = ("is_distilled", "patch_size", "text_encoder_select_layers")
    terms = (
        "Krea 2's licence asks you to filter what it draws, and Shard Studio has no content "
        "filter. It also limits commercial use by revenue."
    )
    exchange_overlap = MappingProxyType({"transformer_blocks": 0.2})
    open_tokenizers = MappingProxyType(
        {"tokenizer": qwen_text.open_tokenizer("Qwen/Qwen3-VL-4B-Instruct")}
    )
    lookalikes = MappingProxyType({"vae": wan_vae.LOOKALIKE})
    lora_rules = LoraRules(f"{_OWN_LAYERS}|{_NARROW_KEYS}")
    text_widths = (2560,)
    text_encoder_title, text_width_key = "qwen3vl_4b", "text_hidden_dim"
    vae_title, latents_per_token = "qwen_image_vae", 4

    def kind_of_folder(self, name: str, pipeline_class: str | None, denoiser: Config) -> str:
        return "krea"

    def kinds_of_file(self, shapes: Shapes) -> tuple[str, ...]:
        return ("krea",) if files.is_transformer(denoiser_shapes(shapes)) else ()

    def kind_by_name(self, name: str) -> str | None:
        """FLUX.1 has a Krea too."""
        return "krea" if re.search(r"krea[\W_]?2(?!\d)", name) else None

    def default_base(self, shapes: Shapes) -> str:
        return "krea-2-turbo"

    def variants_of_file(self, shapes: Shapes) -> tuple[Variant, ...]:
        return _VARIANTS

    def lora_fits(self, updates: Shapes) -> bool:
        """Its attention has common names in diffusers. FLUX.2 dev is as wide, but has more."""
        if any(re.search(_OWN_LAYERS, name) for name in updates):
            return True
        return qwen_text.only_attention(updates, _WIDTH, _WIDTH // 4)

    def scheduler(self, configs: Configs) -> tuple[str, Config]:
        config = {"use_dynamic_shifting": True, "max_image_seq_len": 6400}
        return "FlowMatchEulerDiscreteScheduler", config

    def text_tokens(self, configs: Configs) -> int:
        return 512

    def key_share(self, configs: Configs) -> float:
        config = configs["transformer"]
        return config.get("num_key_value_heads", 12) / config.get("num_attention_heads", 48)

    def as_loaded(self, component: str, class_name: str, config: Config) -> tuple[str, Config]:
        """It shows its text encoder no picture."""
        if component != "text_encoder":
            return class_name, config
        return qwen_text.QWEN3_VL_TEXT.name, qwen_text.language_config(config)


FAMILY = Krea()
