"""What a Z-Image model is made of, and which parts and LoRAs suit it."""

import re
from types import MappingProxyType

from shardstudio.errors import ModelError
from shardstudio.families.z_image import files
from shardstudio.models import names, qwen_text, vae
from shardstudio.models.family import Configs, LoraRules, Variant, controlnets
from shardstudio.models.shapes import Config, Shapes, denoiser_shapes

_TURBO_SHIFT, _BASE_SHIFT = 3.0, 6.0
_NO_TURBO = r"^(?!.*(?i:turbo))"
_SAYS_BASE = rf"{names.START}(?i:de[\W_]?turbo)|{_NO_TURBO}.*{names.word('base')}"
_BASE = Variant(
    "base",
    "Z-Image base",
    "z-image",
    # The published file's name has only its precision after the model's.
    rf"{_SAYS_BASE}|{_NO_TURBO}(?i:z[\W_]?image)({names.AS_PUBLISHED}|$)",
    {"is_distilled": False},
    configs={"scheduler": {"shift": _BASE_SHIFT}},
)
_TURBO = Variant(
    "turbo",
    "Z-Image Turbo",
    "z-image",
    r"(?i)turbo",
    {"is_distilled": True},
    configs={"scheduler": {"shift": _TURBO_SHIFT}},
)
_OWN_LAYERS = r"(layers|refiner)_\d+_(attention_(to_|qkv|out)|feed_forward_w|adaLN_modulation)"
_OTHERS_WIDTHS = {2304, 4608}  # of Lumina and Ideogram, which have the same names


class ZImage(qwen_text.QwenTextFamily):
    name = "z_image"
    title = full_title = "Z-Image"
    kinds = MappingProxyType({"z-image": "a Z-Image model"})
    networks = MappingProxyType(
        {
            "transformer": (files.TRANSFORMER,),
            "text_encoder": (qwen_text.QWEN3, qwen_text.QWEN3_WITH_HEAD),
            "vae": vae.VAES[:1],
        }
    )
    controlnets = (files.CONTROLNET,)
    overflows_float16 = True
    exchange_overlap = MappingProxyType({"layers": 0.2, "control_layers": 0.2})
    open_tokenizers = MappingProxyType({"tokenizer": qwen_text.open_tokenizer("Qwen/Qwen3-4B")})
    lookalikes = MappingProxyType({"vae": vae.LOOKALIKE, "text_encoder": qwen_text.QWEN3_LOOKALIKE})
    lora_rules = LoraRules(rf"{_OWN_LAYERS}\w* \(\d+, 3840\)")
    text_widths = (2560,)
    text_encoder_title, text_width_key = "qwen_3_4b", "cap_feat_dim"
    vae_title, latents_per_token = "Flux's, such as ae", 1

    def kind_of_folder(self, name: str, pipeline_class: str | None, denoiser: Config) -> str:
        if denoiser.get("siglip_feat_dim"):
            raise ModelError(
                "The model is Z-Image Omni, which is not supported. Use z-image-turbo."
            )
        return "z-image"

    def options_of_folder(self, name: str, index: Config, configs: Configs) -> Config:
        """Only the scheduler tells the two apart, and a fine-tune may have borrowed that."""
        is_base = configs["scheduler"].get("shift", 1) >= _BASE_SHIFT
        return {"is_distilled": not (is_base or re.search(_SAYS_BASE, name))}

    def kinds_of_file(self, shapes: Shapes) -> tuple[str, ...]:
        return ("z-image",) if files.is_transformer(denoiser_shapes(shapes)) else ()

    def kind_by_name(self, name: str) -> str | None:
        return "z-image" if re.search(r"(?<![a-z])z[\W_]?image", name) else None

    def default_base(self, shapes: Shapes) -> str:
        return "z-image-turbo"

    def variants_of_file(self, shapes: Shapes) -> tuple[Variant, ...]:
        return _BASE, _TURBO

    def lora_fits(self, updates: Shapes) -> bool:
        own = [shape for name, shape in updates.items() if re.search(_OWN_LAYERS, name)]
        return bool(own) and all(map(_OTHERS_WIDTHS.isdisjoint, own))

    def check(self, configs: Configs) -> None:
        super().check(configs)
        transformer = configs["transformer"]
        for net in (configs[name] for name in controlnets(configs)):
            if net.get("add_control_noise_refiner") == "control_layers":
                raise ModelError(f"That is {files.RELEASE_2_0}")
            if net.get("dim") != transformer.get("dim"):
                raise ModelError("The ControlNet was made for a Z-Image model of another size.")

    def scheduler(self, configs: Configs) -> tuple[str, Config]:
        return "FlowMatchEulerDiscreteScheduler", {"shift": _TURBO_SHIFT}

    def controlnet_template(self, denoiser: Config) -> Config:
        return {key: denoiser[key] for key in denoiser.keys() & {"n_layers"}}

    def text_tokens(self, configs: Configs) -> int:
        return 512


FAMILY = ZImage()
