"""From what a client has sent, to one of our own jobs."""

import re
import reprlib
import shutil
from pathlib import Path
from typing import Any

from fastapi import UploadFile
from pathvalidate import sanitize_filename

from shardstudio.engine import Engine
from shardstudio.errors import without_secrets
from shardstudio.imaging.masks.erased import write_erased_part
from shardstudio.requests.batches import Batch
from shardstudio.requests.output import Output
from shardstudio.requests.tasks import DrawRequest, EditRequest, InpaintRequest, Request
from shardstudio_ui.files import no_room
from shardstudio_ui.openai_api.errors import Refusal
from shardstudio_ui.openai_api.schema import Edit, Generation

_OPENAI_MODELS = re.compile(r"(dall-e|gpt-image|chatgpt-image)(-[\w.-]+)?")
_OWN_FIELDS: tuple[str, ...] = ("seed", "steps", "guidance", "negative_prompt", "sampler", "loras")
_OWN_FIELDS += ("strength", "grow", "feather")
# To leave one of these out would give a picture of something else.
_UNSUPPORTED = {
    "images": "Send the pictures as files, in image or image[].",
    "previous_request_id": "Send the picture itself, in image.",
    "markup": "Send a mask, whose transparent part is repainted.",
}
_PURPOSES = {
    DrawRequest.kind: "draw",
    InpaintRequest.kind: "repaint under a mask",
    EditRequest.kind: "edit without a mask",
}
_MOST_LISTED = 50


def generation(engine: Engine, asked: Generation, owner: bool) -> Batch:
    model = _model(engine, asked.model, DrawRequest.kind, owner)
    return _batch(asked, DrawRequest, model=model, size=_size(asked))


def edit(engine: Engine, asked: Edit, owner: bool, folder: Path) -> Batch:
    """Its pictures are written into ``folder``."""
    for name in asked.unknown_fields:
        if remedy := _UNSUPPORTED.get(field := name.partition("[")[0]):
            raise Refusal(400, f"The field {field} is not supported. {remedy}", param=field)
    if not asked.image:
        raise Refusal(400, "The field image is missing.", "missing_required_parameter", "image")
    if asked.mask and len(asked.image) > 1:
        raise Refusal(
            400, "A mask goes with one picture. Leave it or the others out.", None, "mask"
        )
    try:
        images = [_saved(file, folder / str(n)) for n, file in enumerate(asked.image)]
        mask = _mask(engine, asked, owner, images, folder)
    except OSError as error:
        raise no_room("The upload", error.strerror) from None
    if mask is None:
        model = _model(engine, asked.model, EditRequest.kind, owner)
        return _batch(asked, EditRequest, model=model, size=_size(asked), images=images)
    model = _model(engine, asked.model, InpaintRequest.kind, owner)
    return _batch(asked, InpaintRequest, model=model, image=images[0], mask=mask)


def _mask(
    engine: Engine, asked: Edit, owner: bool, images: list[Path], folder: Path
) -> Path | None:
    """White on black, as the page would otherwise take the paint on a transparent mask."""
    mask = folder / "mask.png"
    if asked.mask:
        sent = _saved(asked.mask, folder / "mask")
        engine.pool.size(sent, "mask")  # so that a fault is said to be the mask's
        if not engine.pool.read(write_erased_part, sent, mask, "mask"):
            raise Refusal(
                400,
                "The mask has no transparent part, and that part is what is repainted. Erase the "
                "area from it, and save it as a PNG.",
                param="mask",
            )
        return mask
    if len(images) == 1 and _repaints_holes(engine, asked.model, owner):
        return mask if engine.pool.read(write_erased_part, images[0], mask, "image") else None
    return None


def _repaints_holes(engine: Engine, name: str | None, owner: bool) -> bool:
    """As DALL-E 2 does, and a model that can change a picture in no other way."""
    if name is None or _OPENAI_MODELS.fullmatch(name):
        return name == "dall-e-2"
    return engine.resolver.listed(name, EditRequest.kind, owner) is None


def _saved(upload: UploadFile, folder: Path) -> Path:
    """Under its own name, which messages and History use."""
    name = re.split(r"[/\\]", upload.filename or "")[-1].strip(". ")
    path = folder / (sanitize_filename(name, "_", platform="universal") or "picture")
    folder.mkdir()
    with upload.file, path.open("wb") as file:
        shutil.copyfileobj(upload.file, file)
    return path


def _model(engine: Engine, name: str | None, task: str, owner: bool) -> str:
    """Even for the owner it is no path or Hub id, as a front end's users may choose it."""
    resolver = engine.resolver
    if name is None or _OPENAI_MODELS.fullmatch(name):
        name = resolver.default(task, owner)
    if choice := resolver.listed(name, task, owner):
        return choice.name
    names = [choice.name for choice in resolver.choices(task, owner)]
    listed = ", ".join(names[:_MOST_LISTED]) + (" and more" if names[_MOST_LISTED:] else "")
    message = f"No model called {reprlib.repr(name)} can {_PURPOSES[task]} here. "
    if fault := resolver.library.named(name, (), owner=owner).refusal:
        message += f"{without_secrets(fault)} "
    message += f"Choose from {listed}." if names else "Ask the owner to offer one that can."
    raise Refusal(400, message, "model_not_found", "model")


def _size(asked: Generation | Edit) -> str | None:
    return None if asked.size.lower() == "auto" else asked.size


def _batch(asked: Generation | Edit, task: type[Request], **fields: Any) -> Batch:
    given = {name: getattr(asked, name, None) for name in _OWN_FIELDS}
    given = {name: value for name, value in given.items() if value is not None}
    own: dict[str, Any] = {name: value for name, value in given.items() if name in task.options()}
    unused = [*asked.unknown_fields, *sorted(given.keys() - own.keys())]
    notices = [f"These fields are not used here: {reprlib.repr(unused)[1:-1]}."] if unused else []
    quality = asked.output_compression
    is_lossy = quality is not None and asked.output_format != "png"
    output = Output(format=asked.output_format, quality=max(1, quality or 0) if is_lossy else None)
    request = task(prompts=(asked.prompt,), count=asked.n, **own, **fields)
    return Batch(request, notices=tuple(notices), output=output)
