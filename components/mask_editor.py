"""Painting a mask.

Gradio's page reads back every component that was ever an input or a progress target of a server
event, at each later event. The editor answers by encoding and uploading all of its layers, which
under the panel's ticks fills the browser's memory. So no server event takes the canvas as an input.
"""

from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr
import numpy as np
from PIL import Image

from app.engine.picture_pool import LIGHT_PIXELS
from app.errors import BadInput
from app.imaging import views
from app.imaging.reading import read_picture
from components.studio import Studio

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
        script = "(canvas) => [canvas?.layers ?? []]"
        return trigger(None, self.canvas, self.strokes, js=script, trigger_mode="multiple")


class GivenMask(NamedTuple):
    """A file that was drawn into the editor. Until it is painted over, a job gets the file."""

    path: Path
    drawn: Image.Image

    def is_untouched(self, strokes: Image.Image | None) -> bool:
        return strokes is not None and strokes.tobytes() == self.drawn.tobytes()


def showing(
    studio: Studio, visitor: str, picture: Path, mask: Path | None
) -> tuple[dict[str, Any], GivenMask | None]:
    """The canvas's value for a screen-sized copy of a picture."""
    shown, given = studio.engine.pool.read(views.screen_copy, picture), None
    # Even an empty one: a new layer ends the editor's history, so Undo cannot bring back the
    # last picture, which the job would know nothing of.
    layer = Image.new("RGBA", shown.size, (*_BRUSH, 0))
    if mask:
        covered = np.asarray(studio.engine.pool.read(views.screen_mask, mask, shown.size)) > 0
        layer.putalpha(Image.fromarray(covered.astype(np.uint8) * 160))
        given = GivenMask(mask, Image.fromarray(covered))
    background, painted_layer = (studio.files.show(visitor, image) for image in (shown, layer))
    return {"background": background, "layers": [painted_layer], "composite": None}, given


def painted(studio: Studio, layers: list[str]) -> Image.Image | None:
    paths = [Path(layer) for layer in layers[:_MAX_LAYERS]]
    if any(studio.engine.pool.pixels(path) > LIGHT_PIXELS for path in paths):
        raise BadInput("The painted mask is larger than the editor. Give it as a mask file.")
    alphas = [read_picture(path, "mask").alpha for path in paths]
    strokes = [np.asarray(alpha) > 0 for alpha in alphas if alpha is not None]
    strokes = [stroke for stroke in strokes if stroke.shape == strokes[0].shape]
    return Image.fromarray(np.any(strokes, axis=0)) if np.any(strokes) else None
