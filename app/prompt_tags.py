"""``<lora:name:0.6>`` in a prompt, as Automatic1111 and Forge write it."""

import re
from typing import NamedTuple

_TAG = re.compile(r"<(?:lora|lyco):([^:<>]+)(?::([^<>]*))?>")


class LoraTag(NamedTuple):
    name: str
    weight: str  # the denoiser's, as typed; empty if it was left out
    has_more: bool


def split_tags(prompt: str) -> tuple[str, list[LoraTag]]:
    """The prompt without its tags, and the tags. A prompt that has none stays as it is."""
    if not (tags := [_tag(name, values) for name, values in _TAG.findall(prompt)]):
        return prompt, []
    words = (text.strip(" ") for text in _TAG.sub("\0", prompt).split("\0"))
    return " ".join(filter(None, words)), tags


def _tag(name: str, text: str) -> LoraTag:
    """The text encoders' weight comes first and the denoiser's second, unless they are named."""
    values = [value.replace(" ", "") for value in text.split(":")]
    weights = dict(zip(("te", "unet"), (v for v in values if "=" not in v), strict=False))
    weights |= dict(value.partition("=")[::2] for value in values if "=" in value)
    return LoraTag(name.strip(), weights.get("unet") or weights.get("te", ""), len(values) > 1)
