"""``<lora:name:0.6>`` in a prompt, as Automatic1111 and Forge write it."""

import re
from collections.abc import Container
from typing import NamedTuple

_TAG = re.compile(r"<(?:lora|lyco):([^:<>]*+)(?::([^<>]*+))?>", re.IGNORECASE)
_TAG_START = re.compile(r"<\s*+(?:lora|lyco)\s*+[:\uff1a][^<>]{0,40}>?", re.IGNORECASE)


class LoraTag(NamedTuple):
    name: str
    weight: str  # the denoiser's, as typed; empty if it was left out
    has_more: bool


def split_tags(prompt: str) -> tuple[str, list[LoraTag]]:
    """The prompt without its tags, and the tags. A prompt that has none stays as it is."""
    if not (tags := [_tag(name, values) for name, values in _TAG.findall(prompt)]):
        return prompt, []
    return without_tags(prompt, {tag.name for tag in tags}), tags


def broken_tag(words: str) -> str | None:
    """In a prompt whose tags have been taken out, what was meant as one."""
    return found[0] if (found := _TAG_START.search(words)) else None


def without_tags(prompt: str, names: Container[str]) -> str:
    """Without the tags of these names. One space takes their place between two words."""
    pieces, start = [], 0
    for found in _TAG.finditer(prompt):
        if found[1].strip() in names:
            pieces.append(prompt[start : found.start()])
            start = found.end()
    if not pieces:
        return prompt
    words = (text.strip(" ") for text in [*pieces, prompt[start:]])
    return " ".join(filter(None, words))


def _tag(name: str, text: str) -> LoraTag:
    """The text encoders' weight comes first and the denoiser's second, unless they are named."""
    values = [value.replace(" ", "") for value in text.split(":")]
    weights = dict(zip(("te", "unet"), (v for v in values if "=" not in v), strict=False))
    weights |= dict(value.partition("=")[::2] for value in values if "=" in value)
    # Text that gives neither is passed on, to be refused as no number.
    weight = weights.get("unet") or weights.get("te") or "".join(values)
    return LoraTag(name.strip(), weight, len(values) > 1)
