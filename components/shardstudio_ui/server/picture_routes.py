"""Serves a visitor's own results and inputs from --data-dir, and the page's scripts."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from shardstudio.errors import BadInput, StudioError
from shardstudio.imaging.io import views
from shardstudio.settings import ASSETS
from shardstudio_ui.studio import Studio

PREFIX = "studio/"
_HEADERS = {"cache-control": "private, max-age=3600", "x-content-type-options": "nosniff"}
_making = ThreadPoolExecutor(2)  # its own, as a photo's thumbnail waits for a helper process


def address(kind: str, name: str, version: object = "") -> str:
    """``kind`` names a route below. ``version`` makes a browser fetch it anew."""
    return f"{PREFIX}{kind}/{quote(name, safe='')}?v={version}"


async def is_logged_out(request: Request) -> bool:
    return request.app.auth is not None and await request.app.get_current_user(request) is None


def routes(studio: Studio) -> list[Route]:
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
        _route("picture", store.history.path, whole),
        _route("thumbnail", store.history.path, small),
        _route("input", stored_input, small),
        _route("input-screen", stored_input, screen),
        _route("input-full", stored_input, full),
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


def _route(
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
