"""Reads a request's body into memory, up to a limit."""

from starlette.requests import Request


async def read_body(request: Request, most_bytes: int) -> bytes | None:
    """None if it is larger. Its stated length is not trusted."""
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > most_bytes:
            return None
    return body
