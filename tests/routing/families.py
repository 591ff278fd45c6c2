"""Small pipelines of families that the app itself does not run, and how to call each."""

import diffusers
import torch
import transformers

from tests import tiny
from tests.routing.helpers import run

HEADS = {"attention_head_dim": 8, "num_attention_heads": 4}


def flow_scheduler():
    return diffusers.FlowMatchEulerDiscreteScheduler()


def video_vae(cls):
    statistics = {"latents_mean": [0.3, -0.2, 0.1, 0.0], "latents_std": [0.8, 1.5, 1.1, 0.6]}
    return tiny.built(
        20, lambda: cls(base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **statistics)
    )


def language_model():
    config = transformers.Qwen3Config(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        initializer_range=0.3,
    )
    return tiny.built(21, lambda: transformers.Qwen3Model(config))


def flux(**transformer):
    return tiny.quiet(diffusers.FluxPipeline(**tiny.flux_parts(**transformer)))


def short_flux():
    """Dynamo traces every block of a whole model anew, at half a second each."""
    return flux(num_layers=2, num_single_layers=2)


def sdxl_union():
    net = tiny.built(
        22,
        lambda: diffusers.ControlNetUnionModel(
            **tiny.UNET,
            conditioning_embedding_out_channels=(4, 4, 4, 4),
            num_control_type=3,
            num_trans_channel=8,
            num_trans_head=2,
            num_proj_channel=8,
        ),
    )
    parts = tiny.sdxl_parts(4)
    return tiny.quiet(diffusers.StableDiffusionXLControlNetUnionPipeline(**parts, controlnet=net))


def sd3_controlnet():
    shape = HEADS | {
        "sample_size": 4,
        "in_channels": 4,
        "out_channels": 4,
        "joint_attention_dim": 32,
        "caption_projection_dim": 32,
        "pooled_projection_dim": 32,
        "pos_embed_max_size": 4,
    }
    t5 = transformers.T5Config(vocab_size=32, d_model=32, d_kv=4, d_ff=8, num_layers=2, num_heads=2)
    pipe = diffusers.StableDiffusion3ControlNetPipeline(
        transformer=tiny.built(23, lambda: diffusers.SD3Transformer2DModel(**shape, num_layers=4)),
        controlnet=tiny.built(24, lambda: diffusers.SD3ControlNetModel(**shape, num_layers=2)),
        scheduler=flow_scheduler(),
        vae=tiny.vae(shift_factor=0.1),
        text_encoder=tiny.clip(transformers.CLIPTextModelWithProjection),
        text_encoder_2=tiny.clip(transformers.CLIPTextModelWithProjection, seed=6),
        text_encoder_3=tiny.built(25, lambda: transformers.T5EncoderModel(t5)),
        tokenizer=tiny.clip_tokenizer(),
        tokenizer_2=tiny.clip_tokenizer(),
        tokenizer_3=tiny.t5_tokenizer(),
    )
    return tiny.quiet(pipe)


QWEN = HEADS | {
    "in_channels": 16,
    "out_channels": 4,
    "joint_attention_dim": 16,
    "axes_dims_rope": (2, 2, 4),
}


def qwen_controlnet():
    pipe = diffusers.QwenImageControlNetPipeline(
        scheduler=flow_scheduler(),
        vae=video_vae(diffusers.AutoencoderKLQwenImage),
        text_encoder=language_model(),
        tokenizer=tiny.t5_tokenizer(),
        transformer=tiny.built(
            26, lambda: diffusers.QwenImageTransformer2DModel(**QWEN, num_layers=4)
        ),
        controlnet=tiny.built(27, lambda: diffusers.QwenImageControlNetModel(**QWEN, num_layers=2)),
    )
    pipe.prompt_template_encode, pipe.prompt_template_encode_start_idx = "u {} a", 2
    return tiny.quiet(pipe)


def wan():
    shape = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 8, "ffn_dim": 32}
    pipe = diffusers.WanPipeline(
        tokenizer=tiny.t5_tokenizer(),
        text_encoder=tiny.t5(),
        vae=video_vae(diffusers.AutoencoderKLWan),
        scheduler=flow_scheduler(),
        transformer=tiny.built(
            28,
            lambda: diffusers.WanTransformer3DModel(
                **HEADS, **shape, num_layers=3, rope_max_seq_len=8
            ),
        ),
    )
    return tiny.quiet(pipe)


def z_image():
    tokenizer = tiny.t5_tokenizer()
    tokenizer.chat_template = "u {{ messages[0].content }} a"
    denoiser = tiny.built(
        29,
        lambda: diffusers.ZImageTransformer2DModel(
            in_channels=4,
            dim=32,
            n_layers=3,
            n_refiner_layers=1,
            n_heads=2,
            n_kv_heads=2,
            cap_feat_dim=16,
            axes_dims=[8, 4, 4],
            axes_lens=[64, 8, 8],
        ),
    )
    for token in (denoiser.x_pad_token, denoiser.cap_pad_token):  # which start uninitialised
        token.normal_(generator=torch.Generator().manual_seed(0))
    pipe = diffusers.ZImagePipeline(
        scheduler=flow_scheduler(),
        vae=tiny.vae(shift_factor=0.1),
        text_encoder=language_model(),
        tokenizer=tokenizer,
        transformer=denoiser,
    )
    return tiny.quiet(pipe)


def nucleus():
    """The one family that diffusers' text cache serves. It is called with embeddings."""
    pipe = diffusers.NucleusMoEImagePipeline(
        transformer=tiny.built(
            30,
            lambda: diffusers.NucleusMoEImageTransformer2DModel(
                **QWEN, num_layers=3, moe_enabled=False
            ),
        ),
        scheduler=flow_scheduler(),
        vae=video_vae(diffusers.AutoencoderKLQwenImage),
        text_encoder=None,
        processor=None,
    )
    return tiny.quiet(pipe)


def draw(pipe, **overrides):
    """``run``, with what these families need besides."""
    if isinstance(pipe, diffusers.WanPipeline):
        overrides = {"num_frames": 1, "negative_prompt": "dog"} | overrides
    if isinstance(pipe, diffusers.NucleusMoEImagePipeline):
        embeds = torch.randn(2, 1, 5, 16, generator=torch.Generator().manual_seed(0))
        mask = torch.tensor([[1, 1, 1, 1, 0]])
        overrides = {
            "prompt": None,
            "prompt_embeds": embeds[0],
            "prompt_embeds_mask": mask,
            "negative_prompt_embeds": embeds[1],
            "negative_prompt_embeds_mask": mask,
        } | overrides
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # SD3 samples its control picture's latents without the generator
        return run(pipe, **overrides)
