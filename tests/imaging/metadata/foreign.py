"""PNGs as other tools write them, and a folder of models to find their names in."""

import json
import re

from PIL import Image, PngImagePlugin

from shardstudio.checkpoints.library import Choice, Lookup
from shardstudio.pipelines.records.restoring import restore

HERE = {
    "juggernautXL": "sdxl",
    "flux1-dev": "flux",
    "flux1-dev-Q8_0": "flux",
    "painter": "flux-fill",
    "changer": "flux-kontext",
    "small": "flux2",
    "ae": "vae",
    "sdxl_vae": "vae",
    "clip_l": "text_encoder",
    "t5xxl_fp16": "text_encoder_2",
    "ink": "lora",
    "film v1.5": "lora",
    "flux-fill": "flux-fill",
    "flux-schnell": "flux",
    "sdxl-base": "sdxl",
}


FAMILIES = {"ae": ("flux",), "t5xxl_fp16": ("flux",), "sdxl_vae": ("sdxl",)}


def find(name, kinds, family):
    stem = re.sub(r"\.(safetensors|sft|gguf)$", "", re.split(r"[/\\]", name)[-1])
    if HERE.get(stem) not in kinds:
        return Lookup(None)
    return Lookup(Choice(f"here/{stem}", (HERE[stem],), "", "", FAMILIES.get(stem, ())))


def png(path, **texts):
    info = PngImagePlugin.PngInfo()
    for keyword, text in texts.items():
        info.add_text(keyword, text if isinstance(text, str) else json.dumps(text))
    Image.new("RGB", (1, 1)).save(path, pnginfo=info)
    return path


def restored(folder, name="a.png", **texts):
    return restore(png(folder / name, **texts), find)


def values(result, *names):
    return tuple(getattr(result.request, name) for name in names)


def assert_notes(result, *words):
    """Each is in one note, and there is no other note."""
    assert [sum(word in note for note in result.notes) for word in words] == [1] * len(words), (
        result.notes
    )
    assert len(result.notes) == len(words), result.notes
