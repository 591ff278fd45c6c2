"""Tells what kind of model a folder or a single file is, and refuses one of the wrong kind."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from app import catalog
from app.checkpoints.headers import Shapes, read_shapes
from app.checkpoints.sources import Source
from app.errors import ModelError
from app.families import FAMILIES, family_of

_PART_CLASSES = {
    "controlnet": ("FluxControlNetModel",),
    "vae": tuple(name for family in FAMILIES for name in family.networks["vae"]),
}
_TITLES = {
    **{kind: title for family in FAMILIES for kind, title in family.kinds.items()},
    "controlnet": "a Flux ControlNet",
    "vae": "a VAE",
    "depth": "a depth model",
    "lora": "a LoRA",
}


def kinds_of(source: Source) -> tuple[str, ...]:
    """What it may be, the likeliest first. Empty if it is nothing that can be loaded."""
    if source.is_single_file:
        return kinds_of_file(read_shapes(source.path(source.name)))
    if "model_index.json" in source.sizes:
        return _kinds_of_pipeline(source)
    if "config.json" in source.sizes:
        found = source.read_json("config.json").get("_class_name")
        return tuple(kind for kind, classes in _PART_CLASSES.items() if found in classes)
    return ()


def kinds_of_file(shapes: Shapes) -> tuple[str, ...]:
    if any(mark in key for key in shapes for mark in ("lora_", "lora.", ".lokr_")):
        return ("lora",)
    return tuple(kind for family in FAMILIES for kind in family.kinds_of_file(shapes))


def _kinds_of_pipeline(source: Source) -> tuple[str, ...]:
    index = source.read_json("model_index.json")
    found = class_names(index)
    for family in FAMILIES:
        if all(found.get(name) in classes for name, classes in family.networks.items()):
            denoiser = source.read_json(f"{family.denoiser}/config.json")
            return (family.kind_of_folder(index.get("_class_name"), denoiser),)
    return ()


def class_names(index: Mapping[str, Any]) -> dict[str, str]:
    """Only the two libraries count: any other entry names code inside the repository."""
    return {
        name: entry[1]
        for name, entry in index.items()
        if isinstance(entry, list) and len(entry) == 2 and entry[0] in ("diffusers", "transformers")
    }


def accepted_kind(name: str, found: Sequence[str], wanted: Sequence[str]) -> str:
    """The wanted kind that a model of one of the found kinds serves as."""
    others = [family.also_serves_as.get(kind) for kind in found if (family := family_of(kind))]
    for kind in (*found, *others):
        if kind and kind in wanted:
            return kind
    what = f"is {_TITLES[found[0]]}, not" if found else "is not in a format that can be loaded as"
    titles = " or ".join(_TITLES[kind] for kind in wanted)
    example = catalog.default(*wanted).name
    raise ModelError(f"{name} {what} {titles}. Choose one in diffusers format, such as {example}.")


def lora_shapes(path: Path) -> Shapes:
    if not path.is_file():
        raise ModelError(f"LoRA {path.name} was not found. Give the path of a .safetensors file.")
    shapes = read_shapes(path)
    if kinds_of_file(shapes) != ("lora",):
        raise ModelError(f"{path.name} is not a LoRA. If it is a checkpoint, give it as the model.")
    return shapes
