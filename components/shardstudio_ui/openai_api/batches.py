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
_OWN_FIELDS = {"seed", "steps", "guidance", "negative_prompt", "sampler", "loras"}
_OWN_FIELDS |= {"strength", "grow", "feather"}
# To leave one of these out would give a picture of something else.
_UNSUPPORTED = {
    "images": "Send the pictures as files, in image or image[].",
    "previous_request_id": "Send the picture itself, in image.",
    "markup": "Send a mask, whose transparent part is repainted.",
}
_PICTURES = ("image", "images", "mask")
_PURPOSES = {
    DrawRequest.kind: "draw",
    InpaintRequest.kind: "repaint under a mask",
    EditRequest.kind: "edit without a mask",
}
_MOST_LISTED = 50


def generation(engine: Engine, asked: Generation, owner: bool) -> Batch:
    if field := next((name for name in asked.unknown_fields if name in _PICTURES), None):
        raise Refusal(400, f"A generation takes no {field}. Use /v1/images/edits.", param=field)
    model = _model(engine, asked.model, DrawRequest.kind, owner)
    return _batch(asked, DrawRequest, model=model, size=asked.wanted_size)


def edit(engine: Engine, asked: Edit, owner: bool, folder: Path) -> Batch:
    """Its pictures are written into ``folder``."""
    for name in asked.unknown_fields:
        if remedy := _UNSUPPORTED.get(field := name.partition("[")[0]):
            raise Refusal(400, f"The field {field} is not supported. {remedy}", param=field)
    if asked.unknown_files:
        sent = reprlib.repr(asked.unknown_files[0])
        raise Refusal(400, f"The file in {sent} would not be used. Send it as image or as mask.")
    if not asked.image:
        raise Refusal(400, "The field image is missing.", "missing_required_parameter", "image")
    if asked.mask and len(asked.image) > 1:
        raise Refusal(
            400, "A mask goes with one picture. Leave it or the others out.", None, "mask"
        )
    size = asked.wanted_size  # a wrong one is refused now, even if it is not used
    try:
        images = [_saved(file, folder / str(n)) for n, file in enumerate(asked.image)]
        mask = _mask(engine, asked, owner, images, folder)
    except OSError as error:
        raise no_room("The upload", error.strerror) from None
    if mask is None:
        model = _model(engine, asked.model, EditRequest.kind, owner)
        return _batch(asked, EditRequest, model=model, size=size, images=images)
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
    if name is None or _is_openais(engine, name, owner):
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
    names = [choice.name for choice in resolver.choices(task, owner)]
    if not names:
        message = f"No model that can {_PURPOSES[task]} is offered here. Ask the owner for one."
        raise Refusal(400, message, "model_not_found", "model")
    if name is None or _is_openais(engine, name, owner):
        return resolver.default(task, owner)
    if choice := resolver.listed(name, task, owner):
        return choice.name
    listed = ", ".join(names[:_MOST_LISTED]) + (" and more" if names[_MOST_LISTED:] else "")
    message = f"No model called {reprlib.repr(name)} can {_PURPOSES[task]} here. "
    if fault := resolver.library.named(name, (), owner=owner).refusal:
        message += f"{without_secrets(fault)} "
    raise Refusal(400, f"{message}Choose from {listed}.", "model_not_found", "model")


def _is_openais(engine: Engine, name: str, owner: bool) -> bool:
    """A folder of the user's may be called dall-e-style."""
    listed = (c.name for task in _PURPOSES for c in engine.resolver.choices(task, owner))
    return bool(_OPENAI_MODELS.fullmatch(name)) and name not in listed


def _batch(asked: Generation | Edit, task: type[Request], **fields: Any) -> Batch:
    given = asked.model_dump(include=_OWN_FIELDS & {*type(asked).model_fields}, exclude_none=True)
    own: dict[str, Any] = {name: value for name, value in given.items() if name in task.options()}
    unused = [*asked.unknown_fields, *sorted(given.keys() - own.keys())]
    notices = [f"These fields are not used here: {reprlib.repr(unused)[1:-1]}."] if unused else []
    quality = asked.output_compression
    is_lossy = quality is not None and asked.output_format != "png"
    output = Output(format=asked.output_format, quality=max(1, quality or 0) if is_lossy else None)
    request = task(prompts=(asked.prompt,), count=asked.n, **own, **fields)
    return Batch(request, notices=tuple(notices), output=output)
