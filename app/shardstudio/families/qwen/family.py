"""What a Qwen-Image model is made of, and which parts and LoRAs suit it."""

import re
from types import MappingProxyType

from shardstudio.errors import ModelError
from shardstudio.families.qwen import files
from shardstudio.models import names, qwen_text, wan_vae
from shardstudio.models.family import Configs, LoraRules, Variant, controlnets
from shardstudio.models.shapes import Config, Shapes, denoiser_shapes

_EDIT_PIPELINE = "QwenImageEditPlusPipeline"
_VARIANTS = (
    Variant("edit-2509", "Qwen-Image-Edit-2509", "qwen-edit", r"(?<!\d)2509(?!\d)"),
    Variant(
        "edit-1",
        "the first Qwen-Image-Edit",
        "qwen-edit",
        rf"^(?!.*2511)(?i:qwen[\W_]?image[\W_]?edit)({names.AS_PUBLISHED}|$)",
        refusal="That release is shown its picture in another way, which is not supported. Use "
        "Edit-2509 or Edit-2511.",
    ),
    Variant(
        "edit-2511",
        "Qwen-Image-Edit-2511",
        "qwen-edit",
        r"(?i)edit(?!ion)|(?<!\d)2511(?!\d)",
        configs={"transformer": {"zero_cond_t": True}},
    ),
    Variant("plain", "Qwen-Image", "qwen", r"(?i)qwen[\W_]?image"),
)
_OWN_LAYERS = r"transformer_blocks_\d+_(img|txt)_(mod_1|mlp_net)"
_ATTENTION = re.compile(r"(?<!single_)transformer_blocks_(\d{1,9})_attn_(to|add)_")
_WIDTH, _DEPTH = 3072, 60
_OTHERS_DEPTH = 20  # FLUX.1 has 19 such blocks, and Hunyuan 20


class Qwen(qwen_text.QwenTextFamily):
    name = "qwen"
    title = full_title = "Qwen-Image"
    kinds = MappingProxyType({"qwen": "a Qwen-Image model", "qwen-edit": "a Qwen-Image-Edit model"})
    networks = MappingProxyType(
        {
            "transformer": (files.TRANSFORMER,),
            "text_encoder": files.TEXT_ENCODERS,
            "vae": (wan_vae.QWEN_IMAGE,),
        }
    )
    controlnets = (files.CONTROLNET,)
    overflows_float16 = True
    exchange_overlap = MappingProxyType({"transformer_blocks": 0.2})
    open_tokenizers = MappingProxyType(
        {"tokenizer": qwen_text.open_tokenizer("Qwen/Qwen2.5-VL-7B-Instruct")}
    )
    lookalikes = MappingProxyType({"vae": wan_vae.LOOKALIKE, "text_encoder": r"qwen.?2.vl"})
    lora_rules = LoraRules(rf"{_OWN_LAYERS}|(?<!single_)transformer_blocks_59_attn_\w+ \(3072, ")
    text_widths = (3584,)
    text_encoder_title, text_width_key = "qwen_2.5_vl_7b", "joint_attention_dim"
    vae_title, latents_per_token = "qwen_image_vae", 4

    def kind_of_folder(self, name: str, pipeline_class: str | None, denoiser: Config) -> str:
        if pipeline_class == _EDIT_PIPELINE:
            return "qwen-edit"
        if re.search("Edit|Layered", str(pipeline_class)) or denoiser.get("use_additional_t_cond"):
            raise ModelError(
                f"The model is made for a {pipeline_class}, which is not supported. Use qwen-image "
                "or qwen-image-edit-2511."
            )
        return "qwen"

    def kinds_of_file(self, shapes: Shapes) -> tuple[str, ...]:
        if not files.has_blocks(own := denoiser_shapes(shapes)):
            return ()
        return ("qwen-edit",) if files.EDIT_2511_MARK in own else ("qwen", "qwen-edit")

    def variants_of_file(self, shapes: Shapes) -> tuple[Variant, ...]:
        return _VARIANTS if len(self.kinds_of_file(shapes)) > 1 else ()

    def kind_by_name(self, name: str) -> str | None:
        if not re.search(r"qwen(?![\W_]?(image)?[\W_]?2[\W_]?1(?!\d))", name):
            return None
        return "qwen-edit" if re.search("edit(?!ion)", name) else "qwen"

    def default_base(self, shapes: Shapes) -> str:
        return "qwen-image"

    def lora_fits(self, updates: Shapes) -> bool:
        """Others' attention has the same names and width, in fewer blocks or with single ones."""
        if any(re.search(_OWN_LAYERS, name) for name in updates):
            return True
        in_blocks = {name: shape for name, shape in updates.items() if "blocks_" in name}
        found = [_ATTENTION.search(name) for name in in_blocks]
        numbers = [int(own[1]) for own in found if own]
        is_attention = all(found) and set(in_blocks.values()) == {(_WIDTH, _WIDTH)}
        return is_attention and _OTHERS_DEPTH <= max(numbers) < _DEPTH

    def check(self, configs: Configs) -> None:
        super().check(configs)
        if len(nets := controlnets(configs)) > 1:
            raise ModelError(
                "Qwen-Image takes one ControlNet at a time. Use one Union ControlNet for both "
                "controls."
            )
        for net in (configs[name] for name in nets):
            if net.get("extra_condition_channels"):
                raise ModelError(
                    "That is Qwen-Image's inpainting ControlNet, which is not supported. Use "
                    "qwen-union, or inpaint with the plain model."
                )
            if _shape(net) != _shape(configs["transformer"]):
                raise ModelError("The ControlNet was made for a Qwen-Image model of another size.")

    def scheduler(self, configs: Configs) -> tuple[str, Config]:
        shifts = {"max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}
        return "FlowMatchEulerDiscreteScheduler", {"use_dynamic_shifting": True, **shifts}

    def controlnet_template(self, denoiser: Config) -> Config:
        return {key: denoiser[key] for key in denoiser.keys() & {"axes_dims_rope"}}

    def text_tokens(self, configs: Configs) -> int:
        return 1024


def _shape(config: Config) -> tuple[int, int]:
    width = config.get("num_attention_heads", 24) * config.get("attention_head_dim", 128)
    return width, config.get("joint_attention_dim", 3584)


FAMILY = Qwen()
