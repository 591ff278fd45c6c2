"""Files that people keep beside their models, and that cannot be loaded, by their true names."""

import re

from shardstudio.checkpoints.files.contents import is_lone, networks_in
from shardstudio.errors import ModelError
from shardstudio.families import FAMILIES, NETWORK_CLASSES, titles
from shardstudio.models.shapes import Shapes, denoiser_shapes

_MODEL = f"Use a model of {titles()}."
_CONTROLNET = f"Use a ControlNet for {titles(tuple(f for f in FAMILIES if f.controlnets))}."
_QWEN3 = "Use the model's own text encoder, such as qwen_3_4b."
_OTHER = "It has no use here."
# The start of a tensor's name that no other family has, what the file then is, and the remedy.
_MARKS = (
    ("distilled_guidance_layer.", "a Chroma model", _MODEL),
    *(
        (mark, "a Hunyuan model", _MODEL)
        for mark in ("txt_in.individual_token_refiner.", "context_embedder.token_refiner.")
    ),
    ("joint_blocks.", "a Stable Diffusion 3 model", _MODEL),
    ("time_text_embed.addition_t_embedding.", "Qwen-Image-Layered", _MODEL),
    ("siglip_embedder.", "Z-Image Omni", _MODEL),
    ("double_stream_blocks.0.block.", "a HiDream model", _MODEL),
    ("head.modulation", "a Wan model", _MODEL),
    ("edm_mean", "a Playground 2.5 model", _MODEL),
    ("edm_vpred.", "a CosXL model", _MODEL),
    ("lora_controlnet", "a Control-LoRA", _CONTROLNET),
    ("control_img_in.", "a Fun ControlNet for Qwen-Image", "Use qwen-union, with Qwen-Image."),
    ("controlnet_blocks.0.y_rms.", "DiffSynth's blockwise ControlNet", "Use qwen-union."),
    ("lllite_unet_", "a ControlNet-LLLite", _CONTROLNET),
    *(
        (mark, "a UMT5 text encoder", "Flux needs t5xxl.")
        for mark in (
            "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.",
            "enc.blk.1.attn_rel_b.",
        )
    ),
    ("v.blk.0.", "a vision tower alone (mmproj)", "To edit, use a text encoder in safetensors."),
    # It has all the layers of Qwen3, and would give other pictures.
    ("model.layers.0.pre_feedforward_layernorm.", "a Gemma model", _QWEN3),
    ("ip_adapter", "an IP-Adapter", _OTHER),
    ("redux_up.", "Flux Redux", _OTHER),
    *((mark, "an upscaler", _OTHER) for mark in ("conv_first.", "model.1.sub.")),
    *((mark, "a textual inversion", _OTHER) for mark in ("emb_params", "clip_g\n", "string_to_")),
)
_REFINER_LABEL_WIDTH, _FLUX2_DEV_TEXT_WIDTH, _FLEX2_CHANNELS = 2560, 15360, 196
_SDXL_LABEL_WIDTH, _SD_FIRST_WIDTH = 2816, 320
_TINY_VAE_LAYER, _RGBA_KERNEL = (64, 64, 3, 3), (4, 3, 3, 3)
_OVER_TIME = re.compile(r"\.(temporal_\w+|time_stack|temp_attentions|motion_modules)\.")
# What quantisers make of a weight's name, and what it was. The last is Nunchaku's.
_RENAMED = (
    (r"\.(qweight|weight(\._data)+)$", ".weight"),
    (r"(transformer_blocks\.\d+)\.norm_q\.", r"\1.attn.norm_q."),
)


def refuse_known(name: str, shapes: Shapes) -> None:
    if found := _what(denoiser_shapes(shapes)):
        raise ModelError(f"{name} is {found[0]}, which is not supported. {found[1]}")


def quantisation_refusal(name: str, shapes: Shapes, scheme: str) -> ModelError:
    """It advises another release only if that would load."""
    for pattern, plain in _RENAMED:
        shapes = {re.sub(pattern, plain, key): shape for key, shape in shapes.items()}
    refuse_known(name, shapes)
    fault = f"is quantised as {scheme}, which is not supported."
    try:
        held = networks_in(shapes)
    except ModelError as error:
        return ModelError(str(error).replace("The model", name, 1))
    except (KeyError, ValueError, IndexError, ZeroDivisionError):
        return ModelError(f"{name} is incomplete or of an unknown design, and {fault} {_MODEL}")
    if is_lone(held, shapes) or any(family.kinds_of_file(shapes) for family in FAMILIES):
        releases = NETWORK_CLASSES[held[0].class_name].quantised_releases or "fp16"
        return ModelError(f"{name} {fault} Use its {releases} release.")
    return ModelError(f"{name} is no model of {titles()}, nor a part of one, and {fault}")


def _what(names: Shapes) -> tuple[str, str] | None:
    text = "\n" + "".join(f"{name}\n" for name in names)
    for mark, title, remedy in _MARKS:
        if f"\n{mark}" in text:
            return title, remedy
    has_label = "\nlabel_emb." in text or "\nadd_embedding." in text
    if re.search(r"\n(control_model|zero_convs|controlnet_down_blocks)\.", text) and not has_label:
        return "a ControlNet for Stable Diffusion 1.5 or 2", _CONTROLNET
    is_unet = "\ninput_blocks." in text or "\ndown_blocks.1.attentions." in text
    if is_unet and (first := names.get("input_blocks.0.0.weight") or names.get("conv_in.weight")):
        label = names.get("label_emb.0.0.weight") or names.get("add_embedding.linear_1.weight")
        if _OVER_TIME.search(text):
            return "a video model", _MODEL
        # diffusers gives the UNets of Kandinsky, DeepFloyd and others the same names.
        has_sd_layers = first[:1] == (_SD_FIRST_WIDTH,) and ".attn2." in text
        if not label and (has_sd_layers or "\ninput_blocks." in text):
            return "a Stable Diffusion 1.5 or 2 model", _MODEL
        if label and label[1:] == (_REFINER_LABEL_WIDTH,):
            return "the SDXL refiner", "Use an SDXL base or inpainting model."
        if label and label[1:] == (_SDXL_LABEL_WIDTH,) and first[1:2] == (8,):
            return "an SDXL model for editing (InstructPix2Pix)", "Edit with klein or Kontext."
    if re.search(r"\n(?!qwen(3|[23]vl)\.)([^.\n]+\.)?blk\.0\.attn_q\.", text.replace("\nenc.", "")):
        return "another language model in GGUF", _QWEN3
    if "\ncap_embedder." in text and "\nnoise_refiner." in text and "\ncap_pad_token" not in text:
        return "a Lumina model", _MODEL
    text_input = names.get("txt_in.weight") or names.get("context_embedder.weight", ())
    if "\ndouble_stream_modulation_img." in text and text_input[1:] == (_FLUX2_DEV_TEXT_WIDTH,):
        return "FLUX.2 dev", _MODEL
    picture_input = names.get("img_in.weight") or names.get("x_embedder.weight", ())
    if "\nsingle_" in text and picture_input[1:] == (_FLEX2_CHANNELS,):
        return "Flex.2", _MODEL
    if "\nvision_model." in text and "\ntext_model." not in text:
        return "a vision encoder", _OTHER
    if names.get("3.conv.4.weight") == _TINY_VAE_LAYER:
        return "one half of a tiny VAE", "Use taef1 for Flux, or taesdxl for SDXL."
    has_frames = any(len(shape) == 5 for key, shape in names.items() if key.startswith("decoder."))
    if has_frames and not networks_in(names):
        first = names.get("encoder.conv1.weight") or names.get("encoder.conv_in.weight", ())
        whose = "Qwen-Image-Layered" if first[1:] == _RGBA_KERNEL else "a video model"
        return f"the VAE of {whose}", "Use the model's own."
    return None
