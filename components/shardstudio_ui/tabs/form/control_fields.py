"""Lays out one control's settings."""

from collections.abc import Callable
from typing import Any

import gradio as gr

from shardstudio.families import FAMILIES
from shardstudio.requests.tasks import Steering
from shardstudio_ui.widgets.fields import Fields

MAPS = {
    "canny": "Canny edges",
    "soft-edge": "Soft edges",
    "line-art": "Line art",
    "depth": "Depth",
    "pose": "Pose",
    "gray": "Gray",
    "blur": "Blur",
    "tile": "Tile",
    "none": "Ready-made map",
}
RANGE, MODE = "control range", "control mode"  # which a model may lack


def map_and_scale(fields: Fields, usual: Steering) -> None:
    with gr.Row():
        look = {"value": usual.preprocess, "filterable": False, "min_width": 110}
        fields.choice("preprocess", gr.Dropdown, "Control map", MAPS, **look)
        fields.slider("scale", "Control scale", usual.scale, info=None, min_width=150)


def details(fields: Fields, usual: Steering, family: Any, while_used: Callable[[str], Any]) -> None:
    """``family`` is the state that holds the family of the tab's model."""
    with while_used(RANGE):
        fields.slider("start", "Control start")
        fields.slider("end", "Control end", usual.end)
    fields.slider("canny_low", "Canny low")
    fields.slider("canny_high", "Canny high")
    with while_used(MODE):
        mode = gr.Dropdown(
            modes_of(family.value),
            value="",
            label="Mode",
            info="Only some Union ControlNets have modes.",
            allow_custom_value=True,
        )
    fields.add("mode", mode)


def modes_of(family: str | None) -> list[tuple[str, Any]]:
    names = next((own.control_modes for own in FAMILIES if own.name == family), ())
    return [("Automatic", ""), *((f"{index} {name}", index) for index, name in enumerate(names))]
