"""Our own routes beside Gradio's: for a visitor's pictures, the page's scripts, and its calls."""

import asyncio
import json
import logging
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

import pydantic
from starlette.requests import Request
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.routing import Route

from shardstudio.engine.wording import progress_text
from shardstudio.errors import BadInput, StudioError, without_secrets
from shardstudio.events import Progress
from shardstudio.imaging.io import views
from shardstudio.imaging.masks import painting
from shardstudio.requests.output import Output
from shardstudio.settings import ASSETS
from shardstudio_ui.stored_pictures import StoredFile
from shardstudio_ui.studio import Studio

PREFIX = "studio/"
LIVE_PATH = f"/{PREFIX}live"
_HEADERS = {"cache-control": "private, max-age=3600", "x-content-type-options": "nosniff"}
_making = ThreadPoolExecutor(2)  # its own, as a photo's thumbnail waits for a helper process
_MOST_BODY_BYTES = 2**14
_log = logging.getLogger(__name__)
_MOST_CALLS = 32
_Update = Callable[[object], None]
_Coordinate = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


def address(kind: str, name: str, version: object = "") -> str:
    """``kind`` names a route below. ``version`` makes a browser fetch it anew."""
    return f"{PREFIX}{kind}/{quote(name, safe='')}?v={version}"


async def is_logged_out(request: Request) -> bool:
    return request.app.auth is not None and await request.app.get_current_user(request) is None


def picture_routes(studio: Studio) -> list[Route]:
    """A visitor's own results and inputs from --data-dir, and the page's scripts."""
    engine, store = studio.engine, studio.engine.store

    def stored_input(visitor: str, digest: str) -> Path:
        if (path := store.inputs.find(visitor, digest)) is None:
            raise BadInput("That picture is no longer stored.")
        return path

    def make(path: Path) -> bytes:
        data = engine.pool.read(views.thumbnail, path)
        store.thumbnails.keep(path, data)
        return data

    async def whole(visitor: str, path: Path) -> Response:
        return _file(path, "png")

    async def small(visitor: str, path: Path) -> Response:
        data = await asyncio.to_thread(store.thumbnails.find, path) or await _made(make, path)
        return Response(data, headers=_HEADERS, media_type="image/webp")

    async def screen(visitor: str, path: Path) -> Response:
        store.inputs.touch(path)  # a form still uses it
        return _file(await _made(studio.pictures.screen_copy, visitor, path), "webp")

    async def full(visitor: str, path: Path) -> Response:
        await _made(studio.pictures.size, visitor, path)  # a batch's files are stored unread
        if await asyncio.to_thread(views.is_plain_jpeg, path):
            return _file(path, "jpeg")
        return _file(await _made(studio.pictures.full_copy, visitor, path), "png")

    return [
        _picture_route("picture", store.history.path, whole),
        _picture_route("thumbnail", store.history.path, small),
        _picture_route("input", stored_input, small),
        _picture_route("input-screen", stored_input, screen),
        _picture_route("input-full", stored_input, full),
        *map(_script_route, (ASSETS / "page").glob("*.js")),
    ]


async def _made(function: Callable[..., Any], *arguments: Any) -> Any:
    return await asyncio.get_running_loop().run_in_executor(_making, function, *arguments)


def _file(path: Path, kind: str) -> Response:
    return FileResponse(path, headers=_HEADERS, media_type=f"image/{kind}")


def _script_route(path: Path) -> Route:
    async def endpoint(request: Request) -> Response:
        headers = {"cache-control": "no-cache"}  # so that an upgrade never meets an old script
        return FileResponse(path, headers=headers, media_type="text/javascript")

    return Route(f"/{PREFIX}page/{path.name}", endpoint)


def _picture_route(
    kind: str, find: Callable[[str, str], Path], send: Callable[[str, Path], Awaitable[Response]]
) -> Route:
    async def endpoint(request: Request) -> Response:
        if await is_logged_out(request):
            return Response("Log in first.", 401)
        try:
            visitor, name = request.state.visitor, request.path_params["name"]
            return await send(visitor, await asyncio.to_thread(find, visitor, name))
        except StudioError:
            return Response("That picture cannot be shown.", 404)

    return Route(f"/{PREFIX}{kind}/{{name}}", endpoint)


async def read_body(request: Request, most_bytes: int) -> bytes | None:
    """None if it is larger. Its stated length is not trusted."""
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > most_bytes:
            return None
    return body


def json_route(
    path: str,
    body_type: type[pydantic.BaseModel],
    answer: Callable[[Request, Any], Awaitable[Response]],
) -> Route:
    """``answer`` gets only a logged-in caller's request, with its checked body."""

    async def endpoint(request: Request) -> Response:
        if await is_logged_out(request):
            return Response("You are logged out. Reload the page, and log in.", 401)
        if (text := await read_body(request, _MOST_BODY_BYTES)) is None:
            return Response("The request is too large.", 413)
        try:
            body = body_type.model_validate_json(text)
        except pydantic.ValidationError:
            return Response("The request cannot be read. Reload the page.", 400)
        return await answer(request, body)

    return Route(path, endpoint, methods=["POST"])


class _Upload(pydantic.BaseModel):
    path: str
    role: Literal["image", "init image", "mask"]
    picture: StoredFile | None = None  # that a mask is for


class _Click(pydantic.BaseModel):
    picture: StoredFile
    point: tuple[_Coordinate, _Coordinate]


def canvas_routes(studio: Studio) -> list[Route]:
    """What the picture boxes and the canvas ask for: to keep an upload, and to select an object."""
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

    return [_streaming_route("keep", _Upload, keep), _streaming_route("select", _Click, select)]


class _Wanted(pydantic.BaseModel):
    picture: str
    whole_job: bool
    output: dict[str, Any]


def download_route(studio: Studio) -> Route:
    """It writes the file, and answers with where to fetch it."""

    def write(wanted: _Wanted, visitor: str, update: _Update) -> Any:
        downloads, output = studio.downloads, Output(**wanted.output)
        if wanted.whole_job:
            path, notices = downloads.job_of(visitor, wanted.picture, output, update)
        else:
            export = studio.engine.exporter.of_picture(visitor, wanted.picture, output)
            path, notices = downloads.picture(visitor, export)
        source = f"gradio_api/file={quote(path)}"
        return {"source": source, "name": Path(path).name, "notices": notices}

    return _streaming_route("download", _Wanted, write)


def _streaming_route(
    name: str, body_type: type[pydantic.BaseModel], work: Callable[..., Any]
) -> Route:
    """It answers in lines of JSON: any with ``progress``, and then ``result`` or ``error``."""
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
