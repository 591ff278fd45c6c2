"""What a Qwen-Image-2.1 model is made of, and which parts and LoRAs suit it."""

import re
from types import MappingProxyType

from shardstudio.families.qwen21 import files
from shardstudio.models import qwen_text
from shardstudio.models.family import Configs, LoraRules, Variant
from shardstudio.models.shapes import Config, Shapes, denoiser_shapes

_KIND = "qwen-2.1"
_TURBO_SIGMAS = [1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568]
_SHIFTED = {"use_dynamic_shifting": True, "shift_terminal": 0.02}
_VARIANTS = (
    Variant(
        "turbo",
        "Qwen-Image-2.1 Turbo",
        _KIND,
        r"(?i)turbo",
        {"is_distilled": True, "sample_sigmas": _TURBO_SIGMAS},
        configs={"scheduler": {"use_dynamic_shifting": False, "shift_terminal": None}},
    ),
    Variant(
        "base",
        "Qwen-Image-2.1",
        _KIND,
        r"(?i)qwen[\W_]?image[\W_]?2[\W_]?1",
        {"is_distilled": False, "sample_sigmas": None},
        configs={"scheduler": _SHIFTED},
    ),
)
_OWN_LAYERS = r"img_mlp_(gate_up|gate_layer|proj|out)\b"
_WIDTH = 4096


class Qwen21(qwen_text.QwenTextFamily):
    name = "qwen21"
    title = full_title = "Qwen-Image-2.1"
    kinds = MappingProxyType({_KIND: "a Qwen-Image-2.1 model"})
    networks = MappingProxyType(
        {
            "transformer": (files.TRANSFORMER,),
            "text_encoder": (
                qwen_text.QWEN3_VL,
                qwen_text.QWEN3_VL_TEXT,
                qwen_text.QWEN3_VL_WITH_HEAD,
            ),
            "vae": (files.VAE,),
        }
    )
    tokenizers = ("processor",)
    terms = "Qwen-Image-2.1's licence is non-commercial: it allows research and evaluation only."
    overflows_float16 = True  # its blocks clip what does
    latent_channels = 64
    usual_size_multiple = 32
    exchange_overlap = MappingProxyType({"transformer_blocks": 0.18})
    open_tokenizers = MappingProxyType(
        {"processor": qwen_text.open_tokenizer("Qwen/Qwen3-VL-8B-Instruct")}
    )
    lora_rules = LoraRules(_OWN_LAYERS)
    text_widths = (4096,)
    text_encoder_title, text_width_key = "qwen3vl_8b", "context_in_dim"
    vae_title, latents_per_token = "qwen_image_2.1_vae", 1

    def kind_of_folder(self, name: str, pipeline_class: str | None, denoiser: Config) -> str:
        return _KIND

    def options_of_folder(self, name: str, index: Config, configs: Configs) -> Config:
        sigmas = index.get("sample_sigmas")
        return {"is_distilled": bool(sigmas), "sample_sigmas": sigmas}

    def kinds_of_file(self, shapes: Shapes) -> tuple[str, ...]:
        return (_KIND,) if files.is_transformer(denoiser_shapes(shapes)) else ()

    def kind_by_name(self, name: str) -> str | None:
        return _KIND if re.search(r"qwen[\W_]?(image)?[\W_]?2[\W_]?1(?!\d)", name) else None

    def default_base(self, shapes: Shapes) -> str:
        return "qwen-image-2.1"

    def variants_of_file(self, shapes: Shapes) -> tuple[Variant, ...]:
        return _VARIANTS

    def lora_fits(self, updates: Shapes) -> bool:
        """Its attention has common names. Of the others as wide, each has layers for the text."""
        if any(re.search(_OWN_LAYERS, name) for name in updates):
            return True
        return qwen_text.only_attention(updates, _WIDTH, _WIDTH)

    def scheduler(self, configs: Configs) -> tuple[str, Config]:
        config = _SHIFTED | {"max_image_seq_len": 8192, "max_shift": 0.9}
        return "FlowMatchEulerDiscreteScheduler", config

    def text_tokens(self, configs: Configs) -> int:
        return 2048  # diffusers sets no limit, but a forecast needs one

    def vae_scale(self, configs: Configs) -> int:
        return 16  # as its pipeline takes it

    def cached_width(self, configs: Configs) -> int:
        config = configs["transformer"]
        width = config.get("num_attention_heads", 32) * config.get("attention_head_dim", 128)
        return 2 * width if config.get("causal_condition", True) else 0


FAMILY = Qwen21()
