"""Small random models of the real classes, and pictures to feed them."""

import shutil
import string

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

SIZE = 32
FLUX = {
    "in_channels": 16,
    "attention_head_dim": 8,
    "num_attention_heads": 4,
    "joint_attention_dim": 16,
    "pooled_projection_dim": 16,
    "axes_dims_rope": [2, 2, 4],
    "guidance_embeds": True,
}
CONTROLNETS = {
    "plain": {"num_layers": 2, "num_single_layers": 0},
    "singles": {"num_layers": 3, "num_single_layers": 2},
    "union": {"num_layers": 2, "num_single_layers": 2, "num_mode": 10},
    "xlabs": {
        "num_layers": 2,
        "num_single_layers": 0,
        "patch_size": 2,
        "conditioning_embedding_channels": 4,
    },
}
UNET = {
    "block_out_channels": (8, 16, 16),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "attention_head_dim": (1, 2, 2),
    "transformer_layers_per_block": (1, 1, 2),
    "use_linear_projection": True,
    "cross_attention_dim": 32,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 4,
    "projection_class_embeddings_input_dim": 40,
}


def built(seed, make):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = make().eval().requires_grad_(False)
        # ControlNet outputs start at zero, which would make any comparison pass.
        for weight in model.parameters():
            if weight.dim() > 1 and not weight.any():
                weight.normal_(std=0.3)
    return model


def clip_tokenizer():
    letters = string.ascii_lowercase
    words = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    vocab = {word: index for index, word in enumerate(words)}
    return transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=16)


def t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_lowercase]
    vocab = [(piece, -1.0) for piece in pieces]
    return transformers.T5Tokenizer(vocab=vocab, extra_ids=0, model_max_length=16)


def clip(cls=transformers.CLIPTextModel, seed=1):
    config = transformers.CLIPTextConfig(
        vocab_size=54,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        projection_dim=16,
        max_position_embeddings=16,
        bos_token_id=0,
        eos_token_id=2,
    )
    return built(seed, lambda: cls(config))


def t5():
    config = transformers.T5Config(
        vocab_size=32,
        d_model=16,
        d_kv=4,
        d_ff=32,
        num_layers=3,
        num_heads=4,
        feed_forward_proj="gated-gelu",
    )
    return built(2, lambda: transformers.T5EncoderModel(config))


def vae(seed=3, cls=diffusers.AutoencoderKL, **options):
    return built(
        seed,
        lambda: cls(
            block_out_channels=(8, 8, 8, 8),
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            norm_num_groups=2,
            sample_size=SIZE,
            **options,
        ),
    )


def controlnet(kind="plain", seed=4):
    return built(seed, lambda: diffusers.FluxControlNetModel(**FLUX, **CONTROLNETS[kind]))


def flux_parts(**transformer):
    return {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        "vae": vae(
            shift_factor=0.1, scaling_factor=0.4, use_quant_conv=False, use_post_quant_conv=False
        ),
        "text_encoder": clip(),
        "tokenizer": clip_tokenizer(),
        "text_encoder_2": t5(),
        "tokenizer_2": t5_tokenizer(),
        "transformer": built(
            5,
            lambda: diffusers.FluxTransformer2DModel(
                **FLUX | {"num_layers": 4, "num_single_layers": 4} | transformer
            ),
        ),
    }


def attentive(transformer):
    """As built, attention is an even average, in which a reference picture hardly shows."""
    for name, weight in transformer.named_parameters():
        if name.endswith(("norm_q.weight", "to_v.weight")):
            weight.mul_(5)
    return transformer


def qwen():
    """Deep enough to have the layers that klein reads, and two that it does not."""
    config = transformers.Qwen3Config(
        vocab_size=32,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=30,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=4,
        initializer_range=0.3,
    )
    return built(8, lambda: transformers.Qwen3ForCausalLM(config))


def klein_parts():
    tokenizer = t5_tokenizer()
    tokenizer.chat_template = "u {{ messages[0].content }} a"
    autoencoder = vae(cls=diffusers.AutoencoderKLFlux2, latent_channels=4)
    # The statistics start at 0 and 1, with which a loader could skip them unnoticed.
    generator = torch.Generator().manual_seed(0)
    autoencoder.bn.running_mean.normal_(generator=generator)
    autoencoder.bn.running_var.uniform_(0.2, 4, generator=generator)
    transformer = {
        "in_channels": 16,
        "num_layers": 2,
        "num_single_layers": 3,
        "attention_head_dim": 8,
        "num_attention_heads": 4,
        "joint_attention_dim": 24,
        "axes_dims_rope": (2, 2, 2, 2),
        "guidance_embeds": False,
    }
    denoiser = built(9, lambda: diffusers.Flux2Transformer2DModel(**transformer))
    for layer in (denoiser.double_stream_modulation_img, denoiser.single_stream_modulation):
        layer.linear.weight.mul_(15)  # or its gates would all but shut the prompt out
    return {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        "vae": autoencoder,
        "text_encoder": qwen(),
        "tokenizer": tokenizer,
        "transformer": attentive(denoiser),
    }


def sdxl_parts(channels=9):
    up = ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D")
    return {
        "scheduler": diffusers.EulerDiscreteScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1
        ),
        "vae": vae(force_upcast=True),
        "text_encoder": clip(),
        "tokenizer": clip_tokenizer(),
        "text_encoder_2": clip(transformers.CLIPTextModelWithProjection, seed=6),
        "tokenizer_2": clip_tokenizer(),
        "unet": built(
            7,
            lambda: diffusers.UNet2DConditionModel(
                **UNET, up_block_types=up, in_channels=channels, sample_size=SIZE // 8
            ),
        ),
    }


def observant(net):
    """As built, a control fades away in its eight convolutions, and a mode hardly shows."""
    for name, weight in net.named_parameters():
        if weight.dim() > 1 and name.startswith("controlnet_cond_embedding."):
            weight.mul_(4)
        elif weight.dim() > 1 and name.startswith("control_add_embedding."):
            weight.mul_(10)
    return net


def sdxl_controlnet(seed=8):
    channels = (4, 4, 4, 4)
    options = {"conditioning_embedding_out_channels": channels}
    return observant(built(seed, lambda: diffusers.ControlNetModel(**UNET, **options)))


def sdxl_union(seed=22):
    options = {"num_control_type": 6, "num_trans_channel": 8, "num_proj_channel": 8}
    options["conditioning_embedding_out_channels"] = (4, 4, 4, 4)
    return observant(built(seed, lambda: diffusers.ControlNetUnionModel(**UNET, **options)))


def quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def flux(*kinds):
    nets = [controlnet(kind, seed=10 + i) for i, kind in enumerate(kinds or ["plain"])]
    net = nets if len(nets) > 1 else nets[0]
    return quiet(diffusers.FluxControlNetPipeline(**flux_parts(), controlnet=net))


def inpaint(channels=9):
    return quiet(diffusers.StableDiffusionXLInpaintPipeline(**sdxl_parts(channels)))


def fill():
    return quiet(diffusers.FluxFillPipeline(**flux_parts(in_channels=288, out_channels=16)))


def kontext():
    parts = flux_parts()
    attentive(parts["transformer"])
    return quiet(diffusers.FluxKontextPipeline(**parts))


def klein(distilled=True):
    return quiet(diffusers.Flux2KleinPipeline(**klein_parts(), is_distilled=distilled))


def sam(folder):
    """Saves a Segment Anything, whose masks are blotches that depend on the picture and click."""
    grid = {"image_size": 64, "patch_size": 16}
    config = transformers.SamConfig(
        vision_config={
            **grid,
            "hidden_size": 16,
            "output_channels": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "window_size": 2,
            "global_attn_indexes": [1],
            "num_pos_feats": 16,
            "initializer_range": 0.3,
        },
        prompt_encoder_config={**grid, "hidden_size": 32},
        mask_decoder_config={
            "hidden_size": 32,
            "mlp_dim": 32,
            "num_attention_heads": 2,
            "iou_head_hidden_dim": 16,
        },
        initializer_range=0.3,
    )
    built(11, lambda: transformers.SamModel(config)).save_pretrained(folder)
    sizing = {"size": {"longest_edge": 64}, "pad_size": {"height": 64, "width": 64}}
    transformers.SamImageProcessorPil(**sizing).save_pretrained(folder)
    return folder


def esrgan(file=None, channels=3):
    """Enlarges four times. With a file, it is saved there."""
    from shardstudio.runtime.upscalers import import_spandrel

    cls = import_spandrel().architectures.ESRGAN.ESRGAN
    torch.manual_seed(12)
    model = cls(in_nc=channels, out_nc=channels, num_filters=8, num_blocks=1).eval()
    with torch.no_grad():  # or its picture would be nearly flat
        model.model[-1].weight *= 60
        model.model[-1].bias.fill_(0.5)
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), file)
    return model


def detr(backbone=None):
    small = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1], "layer_type": "basic"}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.DetrConfig(
        backbone_config=backbone or transformers.ResNetConfig(**small, out_features=["stage2"]),
        d_model=16,
        num_queries=12,
        id2label={0: "cat", 1: "person"},
        **{f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()},
    )
    return transformers.DetrForObjectDetection(config)


def pose_models(folder, experts=1):
    """Saves a pose model, and a detector that sees cats and people, but nobody in black."""
    torch.manual_seed(109)  # with which it does so
    detector = detr().eval()
    for weight in detector.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=2 / weight[0].numel() ** 0.5)
    sizing = {"shortest_edge": 32, "longest_edge": 64}
    processor = transformers.DetrImageProcessorPil(size=sizing)
    detector.class_labels_classifier.weight.data *= 10  # so that it is sure
    backbone = transformers.VitPoseBackboneConfig(
        image_size=[64, 48],
        patch_size=[8, 8],
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_experts=experts,
        part_features=4,
        out_indices=[1],
        initializer_range=0.3,
    )
    config = transformers.VitPoseConfig(backbone_config=backbone, num_labels=17)
    config.initializer_range = 0.3
    pose = transformers.VitPoseForPoseEstimation(config)
    sized = transformers.VitPoseImageProcessorPil(size={"height": 64, "width": 48})
    for name, parts in (("detr", (detector, processor)), ("vitpose", (pose, sized))):
        for part in parts:
            part.save_pretrained(folder / name)
    return {"person_model": str(folder / "detr"), "pose_model": str(folder / "vitpose")}


def picture(width=SIZE, height=SIZE, seed=0):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def mask(width=SIZE, height=SIZE):
    image = Image.new("L", (width, height))
    image.paste(255, (width // 4, height // 4, 3 * width // 4, 3 * height // 4))
    return image


def lora(pipe, seed=0, rank=2):
    """A LoRA on every linear layer of the denoiser, and on CLIP's attention."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for part in ("transformer", "unet", "text_encoder"):
        for path, layer in getattr(pipe, part, torch.nn.Identity()).named_modules():
            if isinstance(layer, torch.nn.Linear) and (part != "text_encoder" or "_proj" in path):
                shapes = {"A": (rank, layer.in_features), "B": (layer.out_features, rank)}
                for half, shape in shapes.items():
                    values = 0.1 * torch.randn(shape, generator=generator)
                    weights[f"{part}.{path}.lora_{half}.weight"] = values
    return weights


def save_all(root):
    parts = flux_parts()
    diffusers.FluxPipeline(**parts).save_pretrained(root / "flux")
    for name, size in (("transformer", "200KB"), ("text_encoder_2", "20KB")):
        shutil.rmtree(root / "flux" / name)
        parts[name].save_pretrained(root / "flux" / name, max_shard_size=size)
    for kind in CONTROLNETS:
        controlnet(kind, seed=10).save_pretrained(root / kind)
    inpaint().save_pretrained(root / "inpaint")
    diffusers.StableDiffusionXLPipeline(**sdxl_parts(4)).save_pretrained(root / "sdxl")
    for name, net in (("sdxl-plain", sdxl_controlnet()), ("sdxl-modes", sdxl_union())):
        net.save_pretrained(root / name)
    sdxl_controlnet(seed=9).save_pretrained(root / "sdxl-other")
    # The published Union names the plain class.
    config = root / "sdxl-modes/config.json"
    config.write_text(config.read_text().replace("ControlNetUnionModel", "ControlNetModel"))
    vae(seed=30, force_upcast=False).save_pretrained(root / "vae")
    # The published CLIP files predate transformers dropping this prefix.
    file = root / "inpaint/text_encoder/model.safetensors"
    weights = {
        f"text_model.{k.removeprefix('text_model.')}": v
        for k, v in load_file(file, backend="pread").items()
    }
    save_file({key: value.clone() for key, value in weights.items()}, file, {"format": "pt"})
    for name, pipe in (("flux", flux()), ("inpaint", inpaint())):
        for seed in (1, 2):
            save_file(lora(pipe, seed), root / f"{name}-lora-{seed}.safetensors")
    plain = diffusers.StableDiffusionXLPipeline(**sdxl_parts(4))
    stronger = {key: 4 * values for key, values in lora(plain, 1).items()}  # to show beside a net
    save_file(stronger, root / "sdxl-lora-1.safetensors")
    for name, pipe in (("fill", fill()), ("kontext", kontext()), ("klein", klein())):
        pipe.save_pretrained(root / name)
    klein(distilled=False).save_pretrained(root / "klein-base")
    weights = {k: v for k, v in lora(klein(), 1).items() if k.startswith("transformer")}
    save_file(weights, root / "klein-lora-1.safetensors")
    picture().save(root / "picture.png")
    mask().save(root / "mask.png")
    return root
