"""The canvas. Its value has the picture and the strokes, so that a job can get nothing else."""

import base64
import json
import math
from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image
from pydantic import BaseModel

from shardstudio.checkpoints import Stack
from shardstudio.errors import BadInput
from shardstudio.imaging.io.views import SCREEN_SIDE
from shardstudio.imaging.masks import painting
from shardstudio.imaging.masks.painting import MaskFile, Painting, Stroke
from shardstudio.requests.tasks import InpaintRequest, Values
from shardstudio_ui.stored_pictures import StoredFile, StoredPicture
from shardstudio_ui.studio import Studio
from shardstudio_ui.widgets import widget
from shardstudio_ui.widgets.fields import bounds_of
from shardstudio_ui.widgets.pictures import parsed

_UNREAD = Image.new("L", (1, 1))


class Canvas(BaseModel):
    picture: StoredPicture | None = None
    strokes: list[Stroke] = []
    invert: bool = False
    outpaint: tuple[int, int, int, int] = (0, 0, 0, 0)

    @classmethod
    def of(cls, value: Any) -> "Canvas":
        return parsed(cls, value, "The picture or the mask")

    @classmethod
    def showing(cls, picture: StoredPicture, mask: StoredFile | None = None) -> "Canvas":
        files = [MaskFile(tool="file", digest=mask.digest, name=mask.name)] if mask else []
        return cls(picture=picture, strokes=list(files))

    @property
    def has_mask(self) -> bool:
        return self.invert or bool(painting.in_effect(self.strokes))


def canvas_widget(elem_id: str) -> Any:
    _, most = bounds_of(InpaintRequest.options()["outpaint"])
    value = Canvas().model_dump()
    return widget("canvas", elem_id, value, mostOutpaint=most, screenSide=SCREEN_SIDE)


def mask_file(studio: Studio, visitor: str, canvas: Canvas) -> Path | None:
    """A mask file that was not painted over stays the same file."""
    match painting.in_effect(canvas.strokes):
        case [MaskFile(erase=False) as file]:
            return studio.pictures.path(visitor, file)
    if not canvas.has_mask:
        return None
    if canvas.picture is None:
        raise BadInput("The mask needs a picture on the canvas. Add one, or clear the mask.")
    painted = _painting(studio, visitor, canvas)
    with studio.files.draft(visitor) as target:
        studio.engine.pool.run(_pixels(studio, painted), painting.write_mask, painted, target)
    return target


def overlay_answer(
    studio: Studio, visitor: str, value: str, fields: Values, stack: Stack
) -> dict[str, Any]:
    """What a job with these other ``fields`` would repaint, and what its model would see."""
    canvas = Canvas.of(value)
    if canvas.picture is None:
        return {}
    painted = _painting(studio, visitor, canvas)
    if not (canvas.has_mask or any(canvas.outpaint)):
        return {}
    own = {"invert": canvas.invert, "outpaint": canvas.outpaint, "image": _UNREAD, "mask": _UNREAD}
    request = InpaintRequest(**fields, **own)  # type: ignore[arg-type]
    if request.size:
        studio.engine.resolver.check_size(request.size, stack)
    left, top, right, bottom = request.outpaint
    extended = (painted.shape[0] + left + right) * (painted.shape[1] + top + bottom)
    arguments = painted, request, stack.native_size, stack.size_multiple
    pixels = max(extended, _pixels(studio, painted))
    if (overlay := studio.engine.pool.run(pixels, painting.overlay, *arguments)) is None:
        return {}
    image = f"data:image/png;base64,{base64.b64encode(overlay.png).decode()}"
    return {
        "image": image,
        "extent": overlay.extent,
        "region": overlay.region,
        "size": overlay.size,
    }


def answer_update(value: str, settings: list[Any], answer: dict[str, Any]) -> Any:
    """The canvas holds ``value`` and ``settings`` against its own, to tell a stale answer."""
    return gr.update(answer=json.dumps({"value": value, "settings": settings, **answer}))


def _painting(studio: Studio, visitor: str, canvas: Canvas) -> Painting:
    pictures, strokes = studio.pictures, painting.in_effect(canvas.strokes)
    files = {s.digest: pictures.path(visitor, s) for s in strokes if isinstance(s, MaskFile)}
    return Painting(pictures.size(visitor, pictures.path(visitor, canvas.picture)), strokes, files)


def _pixels(studio: Studio, painted: Painting) -> int:
    return max([math.prod(painted.shape), *map(studio.engine.pool.pixels, painted.files.values())])
