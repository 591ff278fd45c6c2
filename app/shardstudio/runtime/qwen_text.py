"""How Qwen's language models are traced and cut."""

from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from shardstudio.runtime.network import (
    Example,
    Modules,
    Network,
    Units,
    children,
    layer_units,
    present,
)


def _language_units(model: Any, inside: str = "") -> Units:
    stem = f"{inside}embed_tokens", f"{inside}rotary_emb"
    return layer_units(model, stem, f"{inside}layers", f"{inside}norm")


def units_with_vision(model: Any) -> Units:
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


def with_a_picture(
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
    return with_a_picture(model, example, example.subject.text_tokens, grid)


def _without_cache(model: Any) -> None:
    model.config.get_text_config().use_cache = False


def only_last_state(model: Any) -> None:
    """Its pipelines ask for every layer's output, a gigabyte with pictures, and read the last."""
    _without_cache(model)
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"output_hidden_states": False}), with_kwargs=True
    )
    model.register_forward_hook(
        lambda _, args, output: BaseModelOutput(hidden_states=(output.last_hidden_state,))
    )


LANGUAGE = Network(_language_units, _language_arguments, fuse=_without_cache)
NETWORKS = {
    **dict.fromkeys(("Qwen3Model", "Qwen3VLTextModel"), LANGUAGE),
    "Qwen3VLModel": Network(
        units_with_vision,
        _with_a_large_picture,
        patch=lambda model: model.config.vision_config.spatial_merge_size,
        fuse=only_last_state,
        takes_pixels=lambda model: True,
    ),
}
