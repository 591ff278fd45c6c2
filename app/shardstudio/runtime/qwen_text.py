"""How Qwen's language models are traced and cut, and how their families encode a prompt."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL import Image
from transformers.modeling_outputs import BaseModelOutput

from shardstudio.checkpoints import Stack
from shardstudio.requests.prepared import EditInputs, Prepared
from shardstudio.runtime.families import FamilyRuntime
from shardstudio.runtime.network import (
    Example,
    Modules,
    Network,
    Units,
    children,
    layer_units,
    present,
)

_PICTURE_TOKEN = re.compile(r"<\|(?=(?:image_pad|video_pad|vision_start|vision_end)\|>)")
_SMALL_SIDE = 14  # in tokens, of a picture as Qwen-Image-Edit shows it
# All that a pipeline asks of it is the length of its system message.
_CHAT = "{{ '<|im_start|>system\\n' + messages[0].content[0].text + '<|im_end|>\\n' }}"


def _language_units(model: Any, inside: str = "") -> Units:
    stem = f"{inside}embed_tokens", f"{inside}rotary_emb"
    return layer_units(model, stem, f"{inside}layers", f"{inside}norm")


def _units_with_vision(model: Any) -> Units:
    units, tower = _language_units(model, "language_model."), model.visual
    stem = tuple(
        f"visual.{name}" for name in present(tower, "patch_embed", "pos_embed", "rotary_emb")
    )
    mergers = (
        f"visual.{path}" for path in children(tower, *present(tower, "deepstack_merger_list"))
    )
    blocks = (Modules((path,)) for path in children(model, "visual.blocks"))
    units[0] += [Modules(stem), *blocks, Modules(("visual.merger", *mergers))]
    return units


def _language_arguments(model: Any, example: Example) -> dict[str, Any]:
    tokens = example.subject.text_tokens + example.tokens
    return {
        "input_ids": example.integers(1, tokens),
        "attention_mask": example.integers(1, tokens),
        "output_hidden_states": True,
    }


def _with_a_picture(
    model: Any, example: Example, text: int, grid: tuple[int, int]
) -> dict[str, Any]:
    """The ids and the grid steer its code, so they have values."""
    vision = model.config.vision_config
    rows, columns = (side * vision.spatial_merge_size for side in grid)
    kinds = torch.tensor([[0] * text + [1] * (grid[0] * grid[1])])
    patch_values = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    return {
        "input_ids": kinds * model.config.image_token_id,
        "attention_mask": torch.ones_like(kinds),
        "mm_token_type_ids": kinds,
        "pixel_values": example.floats(rows * columns, patch_values, dtype=torch.float32),
        "image_grid_thw": torch.tensor([[1, rows, columns]]),
    }


def _with_a_large_picture(model: Any, example: Example) -> dict[str, Any]:
    grid = example.rows, example.columns
    return _with_a_picture(model, example, example.subject.text_tokens, grid)


def _with_a_small_picture(model: Any, example: Example) -> dict[str, Any]:
    text = example.subject.text_tokens + example.tokens
    return _with_a_picture(model, example, text, (_SMALL_SIDE, _SMALL_SIDE))


def _without_cache(model: Any) -> None:
    model.config.get_text_config().use_cache = False


def _only_last_state(model: Any) -> None:
    """Its pipelines ask for every layer's output, a gigabyte with pictures, and read the last."""
    _without_cache(model)
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"output_hidden_states": False}), with_kwargs=True
    )
    model.register_forward_hook(
        lambda _, args, output: BaseModelOutput(hidden_states=(output.last_hidden_state,))
    )


_LANGUAGE = Network(_language_units, _language_arguments, fuse=_without_cache)
NETWORKS = {
    **dict.fromkeys(("Qwen3Model", "Qwen3VLTextModel", "Qwen2_5_VLTextModel"), _LANGUAGE),
    "Qwen3VLModel": Network(
        _units_with_vision,
        _with_a_large_picture,
        patch=lambda model: model.config.vision_config.spatial_merge_size,
        fuse=_only_last_state,
        takes_pixels=lambda model: True,
    ),
    "Qwen2_5_VLModel": Network(_units_with_vision, _with_a_small_picture, fuse=_only_last_state),
}


def picture_processor(cls: Any, tokenizer: Any, **options: Any) -> Any:
    """transformers' own also insists on one for videos, which needs torchvision."""

    class ForPictures(cls):
        @classmethod
        def get_attributes(cls) -> list[str]:
            return ["image_processor", "tokenizer"]

        def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str) -> None:
            super().__init__(image_processor, tokenizer, chat_template=chat_template)

    return ForPictures(transformers.Qwen2VLImageProcessorPil(**options), tokenizer, _CHAT)


class QwenTextRuntime(FamilyRuntime):
    template_tokens = 5  # that count against the limit, beside a prompt's own

    def texts(self, stack: Stack, inputs: Prepared, prompt: str) -> dict[str, str | None]:
        texts = {"prompt": prompt}
        if inputs.guidance > 1:
            texts["negative_prompt"] = inputs.negative_prompt
        # Typed in a prompt, a picture's marks would be taken for a picture.
        return {name: _PICTURE_TOKEN.sub("< |", text) for name, text in texts.items()}

    def seen_pictures(self, inputs: Prepared) -> Sequence[Image.Image]:
        return inputs.references if isinstance(inputs, EditInputs) else ()

    def token_count(self, pipe: Any, text: str) -> int:
        return len(_tokenizer(pipe).encode(text)) + self.template_tokens

    def padded_length(self, pipe: Any, stack: Stack, text: str | None) -> int:
        """For a pipeline that pads to its limit. A few tokens more, as joined words may differ."""
        return min(stack.text_tokens, self.token_count(pipe, text or "") + 8)

    def cut_short(self, pipe: Any, stack: Stack, text: str | None) -> str:
        """For a pipeline that has no limit of its own."""
        tokenizer, most = _tokenizer(pipe), stack.text_tokens - self.template_tokens
        ids = tokenizer.encode(text)
        return tokenizer.decode(ids[:most]) if len(ids) > most else text or ""


def _tokenizer(pipe: Any) -> Any:
    return getattr(pipe, "tokenizer", None) or pipe.processor.tokenizer
