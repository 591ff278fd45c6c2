"""Finds the text encoders and the VAE that a single file lacks, among the user's own files."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from shardstudio.checkpoints.resolve import PARTS, Selection, unchecked
from shardstudio.checkpoints.stack import Stack
from shardstudio.errors import ModelError

Check = Callable[[Stack], object]  # raises ModelError if one of its files lacks a weight

# What the published files are called. A fine-tune has the same shapes, but gives other pictures.
_USUAL = re.compile(r"ae\b|flux.*vae|sdxl.?vae|clip.[lg]\.|t5.?xxl|t5.v1.1.xxl|qwen", re.IGNORECASE)


def found_parts(
    selection: Selection, files_of: Callable[[str], Sequence[Path]], check: Check
) -> dict[str, Path]:
    """By component. ``files_of`` lists the lone files that hold one.

    A file that would not load is passed over, as the user did not ask for it.
    """
    stack, found = unchecked(selection), {}
    if selection.base or not stack.networks[stack.denoiser].single_file:
        return {}
    for name in (name for name in PARTS if name in stack.networks):
        if name in selection.parts or not stack.networks[name].catalog_entry:
            continue
        lookalike = stack.family.lookalikes.get(name)
        for file in sorted(filter(Path.is_file, files_of(name)), key=_preference):
            if lookalike and re.search(lookalike, _title(file), re.IGNORECASE):
                continue
            if _suits(selection.with_parts({name: str(file)}), name, check):
                found[name] = file
                break
    return found


def _title(file: Path) -> str:
    """diffusers calls every VAE the same, so then its folder tells what it is."""
    return file.parent.name if file.name.startswith("diffusion_pytorch_model") else file.name


def _preference(file: Path) -> tuple[bool, int, str]:
    """Then the largest, which is the least quantised."""
    return not _USUAL.match(file.name), -file.stat().st_size, file.name


def _suits(selection: Selection, component: str, check: Check) -> bool:
    try:
        stack = unchecked(selection)
        if stack.networks[component].class_name == "AutoencoderTiny":  # it gives coarser pictures
            return False
        if stack.family.part_fault(component, stack.configs):
            return False
        check(replace(stack, networks={component: stack.networks[component]}))
    except ModelError:
        return False
    return True
