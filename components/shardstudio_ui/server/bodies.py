"""Reads a request's body into memory, up to a limit."""

from collections.abc import Awaitable, Callable
from typing import Any

import pydantic
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from shardstudio_ui.server.picture_routes import is_logged_out

_MOST_BYTES = 2**14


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
        if (text := await read_body(request, _MOST_BYTES)) is None:
            return Response("The request is too large.", 413)
        try:
            body = body_type.model_validate_json(text)
        except pydantic.ValidationError:
            return Response("The request cannot be read. Reload the page.", 400)
        return await answer(request, body)

    return Route(path, endpoint, methods=["POST"])
