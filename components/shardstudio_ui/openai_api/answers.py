"""A finished job's pictures, as addresses or as base64 that is sent piece by piece."""

import base64
import json
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cachetools import TTLCache
from PIL import Image
from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse

from shardstudio.imaging.io.writing import SUFFIXES
from shardstudio_ui.api.jobs import Call
from shardstudio_ui.openai_api.errors import Refusal
from shardstudio_ui.openai_api.schema import Edit, Generation, Picture, Pictures

_LINK_SECONDS, _MOST_LINKS = 3600, 50_000
_PIECE_BYTES = 3 * 2**17  # a multiple of three, so that the pieces' base64 can be joined
_FORMATS = {suffix: name for name, suffix in SUFFIXES.items()}
_PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


class Links:
    """Names that cannot be guessed. It is used from the event loop alone."""

    def __init__(self) -> None:
        self._files: TTLCache[str, Path] = TTLCache(_MOST_LINKS, _LINK_SECONDS)

    def add(self, file: Path) -> str:
        name = secrets.token_hex(16) + file.suffix
        self._files[name] = file
        return name

    def response(self, name: str) -> Response:
        if not ((file := self._files.get(name)) and file.is_file()):
            raise Refusal(404, "There is no such picture. An address lasts an hour at most.")
        return FileResponse(file, headers=_PRIVATE, media_type=f"image/{_FORMATS[file.suffix]}")


def described(asked: Generation | Edit, model: str, call: Call) -> Pictures:
    """Without the pictures themselves. It tells where they differ from what was asked."""
    assert call.files
    with Image.open(first := Path(call.files[0])) as picture:
        size, has_alpha = f"{picture.width}x{picture.height}", picture.has_transparency_data
    notices = list(call.notices)
    if asked.wanted_size not in (None, picture.size):
        notices.append(f"A repainted picture keeps its own size, which is {size}.")
    if asked.background == "transparent" and not has_alpha:
        notices.append(
            "The background is not transparent, as the model or the format has no alpha."
        )
    return Pictures(
        created=int(time.time()),
        model=model,
        size=size,
        output_format=_FORMATS[first.suffix],
        notices=notices,
        data=[Picture(seed=saved.seed) for saved in call.saved],
    )


def wants_urls(asked: Generation | Edit, used_model: str) -> bool:
    """Each of OpenAI's models has its own default, and clients count on that."""
    is_dall_e = asked.model != used_model and (asked.model or "").startswith("dall-e")
    usual = "url" if is_dall_e else "b64_json"
    return (asked.response_format or usual) == "url"


def with_urls(answer: Pictures, urls: list[str]) -> Response:
    for picture, url in zip(answer.data, urls, strict=True):
        picture.url = url
    return JSONResponse(answer.model_dump(exclude_none=True), headers=_PRIVATE)


def with_base64(answer: Pictures, files: list[Path]) -> Response:
    """In pieces, as a job's pictures may be larger than all else that the web process holds."""
    return StreamingResponse(_body(answer, files), headers=_PRIVATE, media_type="application/json")


def as_events(answer: Pictures, files: list[Path], event: str) -> Response:
    """For ``stream``. There are no partial pictures, which OpenAI's specification allows."""
    shared = answer.model_dump(exclude={"data", "created"}) | {"created_at": answer.created}

    def pieces() -> Iterator[bytes]:
        for picture, file in zip(answer.data, files, strict=True):
            yield f"event: {event}\ndata: ".encode()
            yield from _with_file(shared | {"type": event, "seed": picture.seed}, file)
            yield b"\n\n"

    return StreamingResponse(pieces(), headers=_PRIVATE, media_type="text/event-stream")


def _body(answer: Pictures, files: list[Path]) -> Iterator[bytes]:
    yield _opened(answer.model_dump(exclude={"data"}), "data") + b"["
    for number, (picture, file) in enumerate(zip(answer.data, files, strict=True)):
        if number:
            yield b","
        yield from _with_file({"seed": picture.seed}, file)
    yield b"]}"


def _with_file(fields: Mapping[str, Any], file: Path) -> Iterator[bytes]:
    """One JSON object."""
    yield _opened(fields, "b64_json") + b'"'
    with file.open("rb") as opened:
        while piece := opened.read(_PIECE_BYTES):
            yield base64.b64encode(piece)
    yield b'"}'


def _opened(fields: Mapping[str, Any], last: str) -> bytes:
    """The start of a JSON object, up to the value of one more key."""
    return f'{json.dumps(fields).removesuffix("}")}, "{last}": '.encode()
