"""Routes that take a small JSON body from the page."""

from collections.abc import Awaitable, Callable
from typing import Any

import pydantic
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from shardstudio_ui.server.bodies import read_body
from shardstudio_ui.server.picture_routes import is_logged_out

_MOST_BYTES = 2**14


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
