"""Serves a visitor's own results and thumbnails from --data-dir, without a temporary copy."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from app.engine import Engine
from app.errors import BadInput, StudioError
from app.imaging import views

PREFIX = "studio/"
_HEADERS = {"cache-control": "private, max-age=3600", "x-content-type-options": "nosniff"}
_making = ThreadPoolExecutor(2)  # its own, as a photo's thumbnail waits for a helper process


def address(kind: str, name: str, version: object = "") -> str:
    """``kind`` is picture, thumbnail or input. ``version`` makes a browser fetch it anew."""
    return f"{PREFIX}{kind}/{quote(name, safe='')}?v={version}"


def routes(engine: Engine) -> list[Route]:
    store = engine.store

    def stored_input(visitor: str, digest: str) -> Path:
        if (path := store.inputs.find(visitor, digest)) is None:
            raise BadInput("That picture is no longer stored.")
        return path

    def make(path: Path) -> bytes:
        data = engine.pool.read(views.thumbnail, path)
        store.thumbnails.keep(path, data)
        return data

    async def whole(path: Path) -> Response:
        return FileResponse(path, headers=_HEADERS, media_type="image/png")

    async def small(path: Path) -> Response:
        data = await asyncio.to_thread(store.thumbnails.find, path)
        data = data or await asyncio.get_running_loop().run_in_executor(_making, make, path)
        return Response(data, headers=_HEADERS, media_type="image/webp")

    return [
        _route("picture", store.history.path, whole),
        _route("thumbnail", store.history.path, small),
        _route("input", stored_input, small),
    ]


def _route(
    kind: str, find: Callable[[str, str], Path], send: Callable[[Path], Awaitable[Response]]
) -> Route:
    async def endpoint(request: Request) -> Response:
        if request.app.auth is not None and await request.app.get_current_user(request) is None:
            return Response("Log in first.", 401)
        try:
            name = request.path_params["name"]
            return await send(await asyncio.to_thread(find, request.state.visitor, name))
        except StudioError:
            return Response("That picture cannot be shown.", 404)

    return Route(f"/{PREFIX}{kind}/{{name}}", endpoint)
