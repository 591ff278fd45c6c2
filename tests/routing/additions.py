"""What people add to a pipeline. Each takes a ``Script``, and is the same on any placement."""

from dataclasses import dataclass, field

import diffusers
import gguf
import torch
from diffusers.quantizers.gguf import utils as gguf_layers
from torch import nn

from shardstudio.runtime.virtual.tensor import VirtualTensor
from tests import tiny
from tests.routing import families
from tests.routing.helpers import denoiser

STEPS = 3
ALWAYS = (-1, 1001)  # timesteps


@dataclass
class Script:
    pipe: diffusers.DiffusionPipeline
    arguments: dict = field(default_factory=dict)  # that the additions need in each call

    def draw(self):
        return families.draw(self.pipe, **{"num_inference_steps": STEPS} | self.arguments)


def cast_layerwise(script):
    denoiser(script.pipe).enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def cache(make_config):
    """Each is set so that it skips work within three steps."""
    return lambda script: denoiser(script.pipe).enable_cache(make_config(script.pipe))


CACHES = {
    "first block": cache(lambda _: diffusers.FirstBlockCacheConfig(threshold=1e3)),
    "taylorseer": cache(
        lambda _: diffusers.TaylorSeerCacheConfig(
            cache_interval=3, disable_cache_before_step=1, taylor_factors_dtype=torch.float32
        )
    ),
    "magcache": cache(
        lambda _: diffusers.MagCacheConfig(num_inference_steps=STEPS, mag_ratios=[1.0] * STEPS)
    ),
    "fastercache": cache(
        lambda pipe: diffusers.FasterCacheConfig(
            spatial_attention_timestep_skip_range=(-1, 999),
            attention_weight_callback=lambda _: 0.5,
            is_guidance_distilled=True,
            current_timestep_callback=lambda: pipe.current_timestep.item(),
        )
    ),
    "pyramid": cache(
        lambda pipe: diffusers.PyramidAttentionBroadcastConfig(
            spatial_attention_block_skip_range=2,
            spatial_attention_timestep_skip_range=ALWAYS,
            current_timestep_callback=lambda: pipe.current_timestep.item(),
        )
    ),
    "seacache": cache(lambda _: diffusers.SeaCacheConfig(threshold=1e3)),
    "text cache": cache(lambda _: diffusers.TextKVCacheConfig()),
}


def load_ip_adapter(script):
    pipe, generator = script.pipe, torch.Generator().manual_seed(3)

    def values(*shape):
        return torch.randn(shape, generator=generator) / 2

    is_flux, layers = not hasattr(pipe, "unet"), {}
    width = 16 if is_flux else 32
    if is_flux:
        for index in range(len(pipe.transformer.transformer_blocks)):
            for key in ("k", "v"):
                layers[f"{index}.to_{key}_ip.weight"] = values(32, width)
                layers[f"{index}.to_{key}_ip.bias"] = values(32)
    else:
        crossing = [m for path, m in pipe.unet.named_modules() if path.endswith("attn2")]
        for index, attention in enumerate(crossing):
            for key in ("k", "v"):
                layers[f"{2 * index + 1}.to_{key}_ip.weight"] = values(attention.inner_dim, width)
    projection = {
        "proj.weight": values(4 * width, 8),
        "proj.bias": values(4 * width),
        "norm.weight": values(width),
        "norm.bias": values(width),
    }
    no_encoder = (
        "image_encoder_pretrained_model_name_or_path" if is_flux else "image_encoder_folder"
    )
    weights = {"image_proj": projection, "ip_adapter": layers}
    pipe.load_ip_adapter(weights, subfolder="", weight_name="", **{no_encoder: None})
    script.arguments["ip_adapter_image_embeds"] = [values(1 if is_flux else 2, 1, 8)]
    if is_flux:
        script.arguments["negative_ip_adapter_image_embeds"] = [values(1, 1, 8)]


def load_lora(script):
    """On the attention of the denoiser and of CLIP, however those layers are stored."""
    generator, weights = torch.Generator().manual_seed(4), {}
    for part in ("transformer", "unet", "text_encoder"):
        model = getattr(script.pipe, part, None) or nn.Identity()
        for path, layer in model.named_modules():
            if path.endswith((".to_q", ".to_v", ".to_out.0", ".q_proj")):
                shapes = {"A": (2, layer.in_features), "B": (layer.out_features, 2)}
                for half, shape in shapes.items():
                    values = 0.3 * torch.randn(shape, generator=generator)
                    weights[f"{part}.{path}.lora_{half}.weight"] = values
    script.pipe.load_lora_weights(weights, adapter_name="style")


def fuse_projections(script):
    denoiser(script.pipe).fuse_qkv_projections()


class GGUFParameter(VirtualTensor):
    """diffusers' class of this name cannot wrap a virtual GPU's tensor. This has its attributes."""

    _is_param = True

    def as_tensor(self):
        return self.detach()


def quantise(script):
    """The blocks' linear layers become diffusers' GGUF layers, where they lie."""
    kind = gguf.GGMLQuantizationType.Q8_0
    for block in denoiser(script.pipe).transformer_blocks:
        for path, old in list(block.named_modules()):
            if type(old) is not nn.Linear or old.in_features % 32:
                continue
            packed = torch.from_numpy(gguf.quantize(old.weight.detach().cpu().numpy(), kind))
            weight = gguf_layers.GGUFParameter(packed, quant_type=kind)
            if not old.weight.is_cpu:
                weight = GGUFParameter(packed, old.weight.device.index)
                weight.quant_type, weight.quant_shape = kind, tuple(old.weight.shape)
            new = gguf_layers.GGUFLinear(old.in_features, old.out_features, True, torch.float32)
            new.weight, new.bias = weight, old.bias
            block.set_submodule(path, new)


def encode_ahead(script):
    pipe = script.pipe
    with torch.no_grad():
        if hasattr(pipe, "unet"):
            names = ["", "negative_", "pooled_", "negative_pooled_"]
            embeds = pipe.encode_prompt("a cat")
        else:
            names = ["", "pooled_"]
            embeds = pipe.encode_prompt("a cat", None, max_sequence_length=16)[:2]
    script.arguments["prompt"] = None
    script.arguments |= {f"{n}prompt_embeds": e for n, e in zip(names, embeds, strict=True)}


def drop_encoder(script):
    encode_ahead(script)
    # SDXL reads a width off its second encoder, and Flux a dtype off its first.
    name = "text_encoder" if hasattr(script.pipe, "unet") else "text_encoder_2"
    setattr(script.pipe, name, None)


def empty_encoder(script):
    encode_ahead(script)
    script.pipe.text_encoder_2.to("meta")


def replace_forward(script):
    """As TeaCache does, it joins the first block's input to the last one's output."""
    model, kept = denoiser(script.pipe), {}
    first, last = model.transformer_blocks[0], model.single_transformer_blocks[-1]
    first_forward, last_forward = first.forward, last.forward

    def note(**kwargs):
        kept["start"] = kwargs["hidden_states"]
        return first_forward(**kwargs)

    def join(**kwargs):
        text, image = last_forward(**kwargs)
        return text, image - kept.pop("start") / 2

    first.forward, last.forward = note, join


ADDITIONS = CACHES | {
    "layerwise casting": cast_layerwise,
    "ip-adapter": load_ip_adapter,
    "lora": load_lora,
    "gguf": quantise,
    "fused projections": fuse_projections,
    "dropped encoder": drop_encoder,
    "emptied encoder": empty_encoder,
    "replaced forward": replace_forward,
}
_FOR_FLUX_AND_SDXL = [
    "layerwise casting",
    "ip-adapter",
    "lora",
    "fused projections",
    "dropped encoder",
    "emptied encoder",
]
_FLUX_CACHES = ["first block", "taylorseer", "magcache", "fastercache", "pyramid"]
# Each pipeline, and the additions that diffusers supports on it.
PIPELINES = {
    "flux": (families.flux, [*_FOR_FLUX_AND_SDXL, *_FLUX_CACHES, "gguf", "replaced forward"]),
    "flux controlnet": (tiny.flux, [*_FOR_FLUX_AND_SDXL, "gguf", "replaced forward"]),
    "sdxl": (tiny.inpaint, _FOR_FLUX_AND_SDXL),
    "wan": (families.wan, ["layerwise casting", "fused projections", "seacache", "first block"]),
    "nucleus": (families.nucleus, ["layerwise casting", "text cache"]),
}
