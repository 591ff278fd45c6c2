"""SDXL, with a 9-channel UNet for inpainting or an ordinary 4-channel one."""

from types import MappingProxyType

from app.errors import ModelError
from app.families.family import (
    DENOISER_PREFIX,
    VAES,
    Config,
    Configs,
    Family,
    Shapes,
    denoiser_shapes,
    vae_scale,
)

PREFIXES = {
    "unet": DENOISER_PREFIX,
    "vae": "first_stage_model.",
    "text_encoder": "conditioner.embedders.0.transformer.",
    "text_encoder_2": "conditioner.embedders.1.model.",
}
_FIRST_LAYER = "input_blocks.0.0.weight"


class Sdxl(Family):
    name = "sdxl"
    title = "SDXL"
    worker = "app.worker.families.sdxl"
    kinds = MappingProxyType({"sdxl": "an SDXL model"})
    networks = MappingProxyType(
        {
            "unet": ("UNet2DConditionModel",),
            "text_encoder": ("CLIPTextModel",),
            "text_encoder_2": ("CLIPTextModelWithProjection",),
            "vae": VAES,
        }
    )
    denoiser = "unet"
    text_encoders = ("text_encoder", "text_encoder_2")
    tokenizers = ("tokenizer", "tokenizer_2")
    pipeline_options = ("force_zeros_for_empty_prompt", "requires_aesthetics_score")
    half_precision = "float16"
    batches_guidance = True

    def kind_of_folder(self, pipeline_class: str | None, denoiser: Config) -> str:
        return "sdxl"

    def kinds_of_file(self, shapes: Shapes) -> tuple[str, ...]:
        is_sdxl = {_FIRST_LAYER, "label_emb.0.0.weight"} <= denoiser_shapes(shapes).keys()
        return ("sdxl",) if is_sdxl else ()

    def default_base(self, shapes: Shapes) -> str:
        return "sdxl-inpaint"

    def networks_in_file(self, shapes: Shapes) -> Configs:
        changes: dict[str, Config] = {
            name: {}
            for name, prefix in PREFIXES.items()
            if any(key.startswith(prefix) for key in shapes)
        }
        changes["unet"] = {"in_channels": denoiser_shapes(shapes)[_FIRST_LAYER][1]}
        if "vae" in changes:
            changes["vae"] = {"force_upcast": True}  # it may be the stock one, which overflows fp16
        return changes

    def check(self, configs: Configs) -> None:
        unet, latent = configs["unet"], configs["vae"].get("latent_channels", 4)
        is_sdxl = unet.get("addition_embed_type") == "text_time"
        if not is_sdxl or unet.get("in_channels", 4) not in (4, 9):
            raise ModelError("The UNet is not an SDXL one with 4 or 9 channels. Try sdxl-inpaint.")
        if latent != 4:
            raise ModelError(
                f"The VAE has {latent} latent channels and SDXL needs 4. Try sdxl-vae-fp16-fix."
            )

    def size_multiple(self, configs: Configs) -> int:
        return max(8, vae_scale(configs["vae"]))

    def text_tokens(self, configs: Configs) -> int:
        return configs["text_encoder_2"].get("max_position_embeddings", 77)

    def native_size(self, configs: Configs) -> int:
        return (configs["unet"].get("sample_size") or 128) * vae_scale(configs["vae"])
