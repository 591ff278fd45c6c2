"""What the picture boxes and the canvas ask for: to keep an upload, and to select an object.

An answer is lines of JSON: any number with ``progress``, and then ``result`` or ``error``.
"""

import asyncio
import json
import logging
import math
import threading
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from shardstudio.engine.wording import progress_text
from shardstudio.errors import BadInput, StudioError, without_secrets
from shardstudio.events import Progress
from shardstudio.imaging.masks import painting
from shardstudio_ui.server.bodies import json_route
from shardstudio_ui.server.picture_routes import PREFIX
from shardstudio_ui.server.stored_pictures import StoredFile
from shardstudio_ui.studio import Studio

_log = logging.getLogger(__name__)
_MOST_CALLS = 32
_Update = Callable[[object], None]
_Coordinate = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


class _Upload(pydantic.BaseModel):
    path: str
    role: Literal["image", "init image", "mask"]
    picture: StoredFile | None = None  # that a mask is for


class _Click(pydantic.BaseModel):
    picture: StoredFile
    point: tuple[_Coordinate, _Coordinate]


def routes(studio: Studio) -> list[Route]:
    pictures, pool = studio.pictures, studio.engine.pool

    def keep(upload: _Upload, visitor: str, update: _Update) -> Any:
        if not studio.files.may_read(visitor, upload.path):
            raise BadInput("That is not a file of yours. Upload it.")
        path = Path(upload.path)
        if upload.role != "mask":
            return pictures.add(visitor, path, upload.role).model_dump()
        shape = upload.picture and pictures.size(visitor, pictures.path(visitor, upload.picture))
        pixels = max(math.prod(size) for size in (pool.size(path, "mask"), shape or ()))
        notice = pool.run(pixels, painting.check_mask_file, path, shape)
        return pictures.add_file(visitor, path).model_dump() | {"notice": notice}

    def select(click: _Click, visitor: str, update: _Update) -> Any:
        path = pictures.path(visitor, click.picture)
        return studio.engine.selector.select(path, click.point, update)

    return [_route("keep", _Upload, keep), _route("select", _Click, select)]


def _route(name: str, body_type: type[pydantic.BaseModel], work: Callable[..., Any]) -> Route:
    places = threading.Semaphore(_MOST_CALLS)

    async def answer(request: Request, body: Any) -> Response:
        if not places.acquire(blocking=False):
            return Response("The server is busy with pictures. Try again in a moment.", 503)
        lines: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def send(**line: Any) -> None:
            loop.call_soon_threadsafe(lines.put_nowait, line)

        def update(event: object) -> None:
            if isinstance(event, Progress):
                send(progress=progress_text(event))

        def run() -> None:
            try:
                send(result=work(body, request.state.visitor, update))
            except StudioError as error:
                send(error=without_secrets(str(error)))
            except Exception:
                _log.exception("The page's call to %s failed.", name)
                send(error="That failed in the server. Its log has the cause.")
            finally:
                places.release()

        threading.Thread(target=run, daemon=True).start()
        # As an event stream, so that no proxy holds the progress back.
        return StreamingResponse(_until_the_end(lines), media_type="text/event-stream")

    return json_route(f"/{PREFIX}{name}", body_type, answer)


async def _until_the_end(lines: asyncio.Queue[dict[str, Any]]) -> AsyncIterator[str]:
    while True:
        line = await lines.get()
        yield f"{json.dumps(line)}\n"
        if "progress" not in line:
            return
