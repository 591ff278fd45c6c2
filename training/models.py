"""Untrained models of the real classes, at demo size."""

from typing import Any

from diffusers import (
    AutoencoderKL,
    EulerDiscreteScheduler,
    FlowMatchEulerDiscreteScheduler,
    FluxControlNetModel,
    FluxTransformer2DModel,
    UNet2DConditionModel,
)
from torch import nn
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    T5Config,
    T5EncoderModel,
)

from training.scenes import SIZE
from training.vocabulary import CLIP_TOKENS, clip_tokenizer, t5_tokenizer

DOWNSCALE = 4
LATENT_CHANNELS = 4
LATENT_SIZE = SIZE // DOWNSCALE
TEXT_WIDTH = 32
FLOW_SHIFT = 3.0
# Only the first axis tells the reference picture's tokens from the target's.
EDIT_ROPE_AXES = (4, 8, 8)


def vae(**overrides: Any) -> AutoencoderKL:
    """The one VAE that both pipelines use: it costs too much to train two."""
    config = {
        "block_out_channels": (16, 16, 32),
        "down_block_types": ("DownEncoderBlock2D",) * 3,
        "up_block_types": ("UpDecoderBlock2D",) * 3,
        "layers_per_block": 1,
        "latent_channels": LATENT_CHANNELS,
        # One group and no attention keep it nearly local, so what it learns on crops carries over.
        "norm_num_groups": 1,
        "mid_block_add_attention": False,
        "sample_size": SIZE,
        "force_upcast": False,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
    }
    return AutoencoderKL(**config | overrides)


def text_encoders() -> nn.ModuleDict:
    """`clip` serves both pipelines, `t5` Flux and `clip_2` SDXL."""
    t5 = T5Config(
        vocab_size=len(t5_tokenizer()),
        d_model=TEXT_WIDTH,
        d_kv=8,
        d_ff=64,
        num_heads=4,
        num_layers=3,
        feed_forward_proj="gated-gelu",
        dropout_rate=0.0,
    )
    return nn.ModuleDict(
        {
            "clip": CLIPTextModel(_clip_config("quick_gelu")),
            "clip_2": CLIPTextModelWithProjection(_clip_config("gelu")),
            "t5": T5EncoderModel(t5),
        }
    )


def flux_denoisers() -> nn.ModuleDict:
    shared = {
        "in_channels": 4 * LATENT_CHANNELS,
        "num_attention_heads": 4,
        "attention_head_dim": 16,
        "joint_attention_dim": TEXT_WIDTH,
        "pooled_projection_dim": TEXT_WIDTH,
        "guidance_embeds": True,
        # The first axis is always zero here, and such narrow heads have nothing to spare for it.
        "axes_dims_rope": (0, 8, 8),
    }
    return nn.ModuleDict(
        {
            "transformer": FluxTransformer2DModel(num_layers=3, num_single_layers=5, **shared),
            "controlnet": FluxControlNetModel(num_layers=2, num_single_layers=0, **shared),
        }
    )


def edit_transformer() -> FluxTransformer2DModel:
    return FluxTransformer2DModel(
        in_channels=4 * LATENT_CHANNELS,
        num_layers=2,
        num_single_layers=3,
        num_attention_heads=4,
        attention_head_dim=sum(EDIT_ROPE_AXES),
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        guidance_embeds=True,
        axes_dims_rope=EDIT_ROPE_AXES,
    )


def unet() -> UNet2DConditionModel:
    return UNet2DConditionModel(
        sample_size=LATENT_SIZE,
        in_channels=2 * LATENT_CHANNELS + 1,
        out_channels=LATENT_CHANNELS,
        block_out_channels=(32, 48, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=(2, 4, 4),
        cross_attention_dim=2 * TEXT_WIDTH,
        use_linear_projection=True,
        norm_num_groups=4,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + TEXT_WIDTH,
    )


def flux_scheduler() -> FlowMatchEulerDiscreteScheduler:
    return FlowMatchEulerDiscreteScheduler(shift=FLOW_SHIFT)


def inpaint_scheduler() -> EulerDiscreteScheduler:
    # Predicting velocity from the last timestep down needs far fewer steps than SDXL's settings.
    return EulerDiscreteScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
    )


def _clip_config(activation: str) -> CLIPTextConfig:
    tokenizer = clip_tokenizer()
    return CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_WIDTH,
        projection_dim=TEXT_WIDTH,
        intermediate_size=64,
        num_attention_heads=4,
        num_hidden_layers=3,
        max_position_embeddings=CLIP_TOKENS,
        hidden_act=activation,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
