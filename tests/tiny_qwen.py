"""Small random models of the families that read Qwen's language models."""

import json
import re

import diffusers
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from shardstudio.runtime.qwen_prompts import picture_processor
from tests import tiny

SIZE = 64
WIDTH = 16  # of every text encoder
_SPECIAL = [
    f"<|{name}|>"
    for name in [
        "endoftext",
        "im_start",
        "im_end",
        "vision_start",
        "vision_end",
        "image_pad",
        "video_pad",
    ]
]
_WORDS = [
    "a",
    "cat",
    "dog",
    "bird",
    "on",
    "the",
    "roof",
    "in",
    "rain",
    "system",
    "user",
    "assistant",
    "Picture",
    "image",
    "1",
    "2",
    "3",
    ":",
]
_VOCABULARY = [*_SPECIAL, "?", "\n", " ", *_WORDS, *(f" {word}" for word in _WORDS)]
# Qwen's own pattern. With a token for each word, the templates have their real lengths.
_PIECES = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+"
_CHAT = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{{ m.content if m.content is string else m.content[0].text }}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TOKEN_IDS = {
    f"{name}_token_id": _VOCABULARY.index(f"<|{token}|>")
    for name, token in (
        ("image", "image_pad"),
        ("video", "video_pad"),
        ("vision_start", "vision_start"),
        ("vision_end", "vision_end"),
    )
}
_LANGUAGE = {
    "vocab_size": 64,
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_VISION = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_HEADS = {"num_attention_heads": 4, "attention_head_dim": 8, "axes_dims_rope": (2, 2, 4)}
_QWEN = {**_HEADS, "in_channels": 16, "out_channels": 4, "joint_attention_dim": WIDTH}
_Z = {"dim": 48, "n_heads": 6, "n_kv_heads": 6, "n_refiner_layers": 2}
TURBO_SIGMAS = [1.0, 0.8, 0.3]


def lively(seed, make):
    """Gates, norms and a ControlNet's outputs start at 0 or 1, where a lost one would not show."""
    model, generator = tiny.built(seed, make), torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.dim() == 1 or name.endswith("gamma"):
            weight.add_(0.2 * torch.randn(weight.shape, generator=generator))
        else:
            weight.normal_(std=weight[0].numel() ** -0.5, generator=generator)
    return model


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(_VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(_PIECES), "isolated")
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=_SPECIAL[0], chat_template=_CHAT, model_max_length=4096
    )


def _processor(cls, **published):
    processor = picture_processor(cls, tokenizer(), **published)
    processor.chat_template = _CHAT
    return processor


def qwen3():
    config = transformers.Qwen3Config(**_LANGUAGE, head_dim=8)
    return lively(40, lambda: transformers.Qwen3Model(config))


def qwen3_vl(cls=transformers.Qwen3VLForConditionalGeneration):
    config = transformers.Qwen3VLConfig(
        text_config={**_LANGUAGE, "head_dim": 8, "rope_parameters": dict(_ROPE)},
        vision_config={
            **_VISION,
            "out_hidden_size": WIDTH,
            "deepstack_visual_indexes": [0],
            "num_position_embeddings": 16,
        },
        **TOKEN_IDS,
    )
    return lively(41, lambda: cls(config))


def qwen25_vl():
    config = transformers.Qwen2_5_VLConfig(
        text_config={**_LANGUAGE, "rope_parameters": dict(_ROPE)},
        vision_config={
            **_VISION,
            "out_hidden_size": WIDTH,
            "fullatt_block_indexes": [1],
            "window_size": 224,
        },
        **TOKEN_IDS,
    )
    return lively(42, lambda: transformers.Qwen2_5_VLForConditionalGeneration(config))


def wan_vae(cls=diffusers.AutoencoderKLQwenImage, channels=4, **options):
    statistics = {
        "latents_mean": torch.linspace(-1, 1, channels).tolist(),
        "latents_std": torch.linspace(0.5, 2, channels).tolist(),
    }
    return lively(
        43, lambda: cls(base_dim=4, z_dim=channels, num_res_blocks=1, **statistics, **options)
    )


def _scheduler(**options):
    return diffusers.FlowMatchEulerDiscreteScheduler(**options)


def krea(distilled=True):
    config = {
        "in_channels": 16,
        "num_layers": 3,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "attention_head_dim": 8,
        "axes_dims_rope": (2, 2, 4),
        "intermediate_size": 96,
        "timestep_embed_dim": 16,
        "text_hidden_dim": WIDTH,
        "num_text_layers": 3,
        "text_num_attention_heads": 2,
        "text_num_key_value_heads": 2,
        "text_intermediate_size": 32,
        "num_layerwise_text_blocks": 1,
        "num_refiner_text_blocks": 1,
    }
    pipe = diffusers.Krea2Pipeline(
        _scheduler(use_dynamic_shifting=True, max_image_seq_len=6400),
        wan_vae(),
        qwen3_vl(transformers.Qwen3VLModel),
        tokenizer(),
        lively(44, lambda: diffusers.Krea2Transformer2DModel(**config)),
        text_encoder_select_layers=(1, 2, 3),
        is_distilled=distilled,
    )
    return tiny.quiet(pipe)


def _shifted():
    shifts = {"max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}
    return _scheduler(use_dynamic_shifting=True, **shifts)


def qwen21(turbo=False):
    config = {**_HEADS, "in_channels": 8, "out_channels": 8, "num_layers": 3}
    published = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    pipe = diffusers.QwenImage21Pipeline(
        _scheduler() if turbo else _shifted(),
        wan_vae(
            diffusers.AutoencoderKLQwenImage21, 8, decoder_base_dim=6, dim_mult=[1, 2, 2, 2, 2]
        ),
        qwen3_vl(),
        _processor(transformers.Qwen3VLProcessor, **published),
        lively(45, lambda: diffusers.QwenImage21Transformer2DModel(**config, context_in_dim=WIDTH)),
        sample_sigmas=TURBO_SIGMAS if turbo else None,
    )
    return tiny.quiet(pipe)


def qwen_union():
    return lively(47, lambda: diffusers.QwenImageControlNetModel(**_QWEN, num_layers=2))


def _keep_picture_marks(pipe):
    """diffusers drops the processor's marks of a picture's tokens, which give them positions."""

    def marked(_, args, kwargs):
        marks = pipe.processor.create_mm_token_type_ids(kwargs["input_ids"])
        return args, kwargs | {"mm_token_type_ids": torch.tensor(marks)}

    pipe.text_encoder.register_forward_pre_hook(marked, with_kwargs=True)


def qwen(cls=diffusers.QwenImagePipeline):
    is_edit, parts = "Edit" in cls.__name__, {}
    if is_edit:
        parts["processor"] = _processor(transformers.Qwen2VLProcessor)
    if "ControlNet" in cls.__name__:
        parts["controlnet"] = diffusers.QwenImageMultiControlNetModel([qwen_union()])
    config = {**_QWEN, "num_layers": 3, "zero_cond_t": is_edit}
    pipe = cls(
        scheduler=_shifted(),
        vae=wan_vae(dim_mult=[1, 1, 2, 2]),
        text_encoder=qwen25_vl(),
        tokenizer=tokenizer(),
        transformer=lively(46, lambda: diffusers.QwenImageTransformer2DModel(**config)),
        **parts,
    )
    if is_edit:
        _keep_picture_marks(pipe)
        for block in pipe.transformer.transformer_blocks:
            block.attn.norm_added_k.weight.mul_(3)  # or a megapixel's tokens would drown the prompt
    return tiny.quiet(pipe)


def z_union(release=2):
    config = {"control_layers_places": [0, 2], "control_in_dim": 4}
    if release == 2:
        config |= {"control_refiner_layers_places": [0, 1], "control_in_dim": 9}
        config["add_control_noise_refiner"] = "control_noise_refiner"
    return lively(49, lambda: diffusers.ZImageControlNetModel(**_Z, **config))


def z_image(cls=diffusers.ZImagePipeline, shift=3.0, release=2):
    config = {**_Z, "in_channels": 4, "n_layers": 3, "cap_feat_dim": WIDTH, "axes_dims": [2, 2, 4]}
    pipe = cls(
        scheduler=_scheduler(shift=shift),
        vae=tiny.flux_parts()["vae"],
        text_encoder=qwen3(),
        tokenizer=tokenizer(),
        transformer=lively(48, lambda: diffusers.ZImageTransformer2DModel(**config)),
        **({"controlnet": z_union(release)} if "ControlNet" in cls.__name__ else {}),
    )
    return tiny.quiet(pipe)


def save(pipe, folder):
    """Of a processor, the tokenizer is saved, under the published class's name."""
    processor = getattr(pipe, "processor", None)
    if processor:
        pipe.register_modules(processor=processor.tokenizer)
    pipe.save_pretrained(folder)
    if processor:
        index = json.loads((folder / "model_index.json").read_text())
        index["processor"] = ["transformers", type(processor).__base__.__name__]
        (folder / "model_index.json").write_text(json.dumps(index))


def save_all(root):
    pipes = {
        "krea": krea(),
        "krea-raw": krea(distilled=False),
        "qwen21": qwen21(),
        "qwen21-turbo": qwen21(turbo=True),
        "qwen": qwen(),
        "qwen-edit": qwen(diffusers.QwenImageEditPlusPipeline),
        "z-image": z_image(),
        "z-image-slow": z_image(shift=6.0),
    }
    for name, pipe in pipes.items():
        save(pipe, root / name)
    for name in ("krea", "qwen21", "qwen", "z-image"):
        weights = tiny.lora(pipes[name], 1)
        own = {k: v for k, v in weights.items() if re.match(r"transformer\..*(blocks|layers)\.", k)}
        own = {key: 2 * values for key, values in own.items()}  # to show in a small mask too
        save_file(own, root / f"{name}-lora-1.safetensors")
    for name, net in (("qwen-net", qwen_union()), ("z-net", z_union()), ("z-net-1", z_union(1))):
        net.save_pretrained(root / name)
