"""Painting a mask.

Gradio's page reads back every component that was ever an input or a progress target of a server
event, at each later event. The editor answers by encoding and uploading all of its layers, which
under the panel's ticks fills the browser's memory. So no server event takes the canvas as an input.
"""

from pathlib import Path
from typing import Any

import gradio as gr
import numpy as np
from PIL import Image

from app.imaging.reading import read_mask, read_picture
from components.files import Files
from components.pictures import for_screen

_BRUSH = (255, 64, 129)
_MAX_LAYERS = 4


class MaskEditor:
    def __init__(self) -> None:
        self.canvas = gr.ImageEditor(
            label="Paint what to replace",
            format="png",
            sources=(),
            transforms=(),
            layers=False,
            brush=gr.Brush(colors=["rgba({}, {}, {}, 0.6)".format(*_BRUSH)], color_mode="fixed"),
            buttons=["fullscreen"],
            height=400,
            canvas_size=(512, 512),
            interactive=True,
            elem_id="inpaint-editor",
        )
        self.strokes = gr.File(file_count="multiple", visible=False)

    def read_on(self, trigger: Any) -> Any:
        """Copy the painted layers to ``strokes``, within the browser."""
        return trigger(None, self.canvas, self.strokes, js="(canvas) => [canvas?.layers ?? []]")


def showing(files: Files, visitor: str, picture: Path, mask: Path | None) -> dict[str, Any]:
    """The canvas's value for a screen-sized copy of a picture."""
    shown = for_screen(read_picture(picture).flattened())
    # Even an empty one: a new layer ends the editor's history, so Undo cannot bring back the
    # last picture, which the job would know nothing of.
    layer = Image.new("RGBA", shown.size, (*_BRUSH, 0))
    if mask:
        alpha = Image.fromarray(read_mask(mask).astype(np.uint8) * 160)
        layer.putalpha(alpha.resize(shown.size, Image.Resampling.NEAREST))
    background, painted_layer = (files.show(visitor, image) for image in (shown, layer))
    return {"background": background, "layers": [painted_layer], "composite": None}


def painted(layers: list[str]) -> Image.Image | None:
    alphas = [read_picture(Path(layer), "mask").alpha for layer in layers[:_MAX_LAYERS]]
    strokes = [np.asarray(alpha) > 0 for alpha in alphas if alpha is not None]
    strokes = [stroke for stroke in strokes if stroke.shape == strokes[0].shape]
    return Image.fromarray(np.any(strokes, axis=0)) if np.any(strokes) else None
