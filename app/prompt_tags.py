"""``<lora:name:0.6>`` in a prompt, as Automatic1111 and Forge write it."""

import re
from typing import NamedTuple

# The parts after the weight are for the text encoder and for single blocks.
_TAG = re.compile(r"<(?:lora|lyco):(?P<name>[^:<>]+)(?::(?P<weight>[^:<>]*)(?P<more>:[^<>]*)?)?>")


class LoraTag(NamedTuple):
    name: str
    weight: str  # as typed; empty if it was left out
    has_more: bool


def split_tags(prompt: str) -> tuple[str, list[LoraTag]]:
    """The prompt without its tags, and the tags. A prompt that has none stays as it is."""
    tags = [
        LoraTag(found["name"].strip(), (found["weight"] or "").strip(), bool(found["more"]))
        for found in _TAG.finditer(prompt)
    ]
    if not tags:
        return prompt, []
    words = (text.strip(" ") for text in _TAG.sub("\0", prompt).split("\0"))
    return " ".join(filter(None, words)), tags
