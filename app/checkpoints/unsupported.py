"""Files that people keep beside their models, and that cannot be loaded, by their true names."""

from app.errors import ModelError
from app.families.family import Shapes, denoiser_shapes

_FLUX = "Use a FLUX.1 or FLUX.2 klein model."
_SDXL = "Use an SDXL, FLUX.1 or FLUX.2 klein model."
_OTHER = "It has no use here."
# The start of a tensor's name that gives the file away, what it then is, and the remedy.
_MARKS = (
    ("distilled_guidance_layer.", "a Chroma model", _FLUX),
    ("txt_in.individual_token_refiner.", "a HunyuanVideo model", _FLUX),
    ("joint_blocks.", "a Stable Diffusion 3 model", _SDXL),
    ("transformer_blocks.0.img_mod.", "a Qwen-Image model", _FLUX),
    ("double_stream_blocks.", "a HiDream model", _FLUX),
    ("cap_embedder.", "a Z-Image or Lumina model", _FLUX),
    ("blocks.0.cross_attn.", "a Wan or another video model", _FLUX),
    ("edm_mean", "a Playground 2.5 model", _SDXL),
    ("edm_vpred.", "a CosXL model", _SDXL),
    *(
        (mark, "a ControlNet for SDXL or SD 1.5", "Only Flux takes ControlNets here.")
        for mark in ("control_model.", "zero_convs.", "controlnet_down_blocks.", "lora_controlnet")
    ),
    *(
        (mark, "UMT5, the text encoder of video models", "Flux needs t5xxl.")
        for mark in (
            "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.",
            "enc.blk.1.attn_rel_b.",
        )
    ),
    ("blk.0.attn_q.", "a language model in GGUF", "For klein, use Qwen3 in safetensors."),
    *((mark, "an IP-Adapter", _OTHER) for mark in ("ip_adapter", "image_proj.")),
    ("redux_up.", "Flux Redux", _OTHER),
    *((mark, "an upscaler", _OTHER) for mark in ("conv_first.", "model.1.sub.")),
    *((mark, "a textual inversion", _OTHER) for mark in ("emb_params", "clip_g", "string_to_")),
)
_REFINER_LABEL_WIDTH, _FLUX2_DEV_TEXT_WIDTH, _FLEX2_CHANNELS = 2560, 15360, 196


def refuse_known(name: str, shapes: Shapes) -> None:
    if found := _what(denoiser_shapes(shapes)):
        raise ModelError(f"{name} is {found[0]}, which is not supported. {found[1]}")


def _what(names: Shapes) -> tuple[str, str] | None:
    text = "\n" + "\n".join(names)
    for mark, title, remedy in _MARKS:
        if f"\n{mark}" in text:
            return title, remedy
    is_unet = "\ninput_blocks." in text or "\ndown_blocks.1.attentions." in text
    if is_unet and (first := names.get("input_blocks.0.0.weight") or names.get("conv_in.weight")):
        label = names.get("label_emb.0.0.weight") or names.get("add_embedding.linear_1.weight")
        if not label:
            return "a Stable Diffusion 1.5 or 2 model", _SDXL
        if label[1:] == (_REFINER_LABEL_WIDTH,):
            return "the SDXL refiner", "Use an SDXL base or inpainting model."
        if first[1:2] == (8,):
            return "an SDXL model for editing (InstructPix2Pix)", "Edit with klein or Kontext."
    if names.get("txt_in.weight", ())[1:] == (_FLUX2_DEV_TEXT_WIDTH,):
        return "FLUX.2 dev", _FLUX
    if (names.get("img_in.weight") or names.get("x_embedder.weight", ()))[1:] == (_FLEX2_CHANNELS,):
        return "Flex.2", _FLUX
    if "\nvision_model." in text and "\ntext_model." not in text:
        return "a vision encoder", _OTHER
    if any(len(shape) == 5 for key, shape in names.items() if key.startswith("decoder.")):
        return "the VAE of Qwen-Image or of a video model", "Flux needs ae, and SDXL sdxl_vae."
    return None
