"""Lays out the settings that every task has."""

import json
from collections.abc import Sequence
from typing import Any

import gradio as gr

from shardstudio.requests.tasks import Lora, Request
from shardstudio_ui.studio import Form, Studio
from shardstudio_ui.widgets import fold, in_browser, script, widget
from shardstudio_ui.widgets.fields import Fields, bounds_of, model_list
from shardstudio_ui.widgets.pictures import parsed

PARTS = {
    "vae": "VAE",
    "text_encoder": "Text encoder (CLIP-L, Qwen3)",
    "text_encoder_2": "Second text encoder (T5, CLIP-G)",
}
_SIZES = ("1024x1024", "1216x832", "832x1216", "1344x768", "768x1344", "768x768", "512x512")
_DEMO_SIZES = ("64x64", "128x128")


def size_and_seed(studio: Studio, kind: str, fields: Fields) -> None:
    with gr.Row(elem_classes="size-and-seed"):
        sizes = [("Automatic", ""), *(_DEMO_SIZES if studio.settings.demo else _SIZES)]
        look = {"min_width": 90, "scale": 1}
        size = gr.Dropdown(
            sizes,
            value="",
            label="Size",
            allow_custom_value=True,
            elem_classes="takes-typed",
            **look,
        )
        fields.add("size", size)
        seed = fields.number("seed", "Seed", -1, **look)
        reuse = gr.Button("Reuse", size="sm", scale=0, min_width=0)
        random = gr.Button("Random", size="sm", scale=0, min_width=0)
    in_browser([reuse.click], script("viewer", "seedOf", f"{kind}-result"), seed, seed)
    in_browser([random.click], "() => -1", None, seed)


def steps_and_guidance(studio: Studio, fields: Fields, advice: Request) -> None:
    most = studio.settings.limits.max_steps
    with gr.Row():
        fields.slider("steps", "Steps", advice.steps, most=most, info=None)
        fields.slider("guidance", "Guidance", advice.guidance, step=0.1, info=None)


def model_parts(studio: Studio, kind: str, fields: Fields, family: Any) -> None:
    """``family`` is the state that holds the family of the tab's model."""
    with fold("Model parts"):
        for name, label in PARTS.items():
            fields.model(name, studio, name, label, family=family, blank="The model's own")
        info = "Supplies what a single-file model lacks."
        fields.model("base", studio, kind, "Base", blank="Automatic", info=info, single_files=False)


def lora_rows(studio: Studio, kind: str, family: Any) -> Any:
    """The list that adds a LoRA, and a row for each in use. Returns the widget of the rows."""
    name = f"{kind}-add-lora"
    look: Form = {"value": None, "elem_id": name, "interactive": True}  # though no event reads it
    adding = model_list(studio, "lora", "Add a LoRA", family=family, **look)
    low, high = bounds_of(Lora.options()["weight"])
    return widget(
        "lora-rows", f"{kind}-loras", [], low=low, high=high, list=name, listId=adding._id
    )


def loras_in(value: Any) -> list[dict[str, Any]]:
    """The request checks their fields."""
    return parsed(list[dict[str, Any]], value, "A LoRA")


def rows_for(loras: Sequence[Lora]) -> str:
    return json.dumps([{"source": lora.source, "weight": lora.weight} for lora in loras])
