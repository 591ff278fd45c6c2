"""Stands in front of Gradio. It names each visitor, and closes what Gradio leaves open."""

import contextlib
import json
import re
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.engine import OWNER
from app.errors import BadInput, StudioError
from app.units import MIB
from components import picture_routes
from components.access import COOKIE, OWNER_HEADER, Access, new_visitor
from components.files import Files
from components.uploads import Uploads

# Only these are served, so a route that a later Gradio adds is closed until it is listed.
_PAGES = re.compile(
    r"/(|config/?|login/?|logout|theme\.css|favicon\.ico|robots\.txt|manifest\.json|(assets|static|svelte)/.*)"
)
_PLAIN = re.compile(
    r"info/?|openapi\.json|app_id/?|user/?|login_check/?|startup-events|upload_progress"
)
_WITH_BODY = re.compile(r"queue/join|cancel|reset/?|call/(v2/)?\w+/?")
_WITH_SESSION = re.compile(r"(?:heartbeat|call/(?:v2/)?\w+)/([\w-]+)")
_API = "/gradio_api/"
_MAX_JSON_BYTES = 2 * MIB
_MAX_SESSIONS = 20_000


class _Refused(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self._status, self._reason = status, reason

    def response(self, uploading: bool) -> Response:
        if uploading:  # the page shows this answer as it is
            return PlainTextResponse(self._reason, self._status)
        return JSONResponse({"detail": self._reason, "error": self._reason}, self._status)


class Guard:
    def __init__(self, app: ASGIApp, access: Access, files: Files, uploads: Uploads) -> None:
        self._app, self._access, self._files, self._uploads = app, access, files, uploads
        self._sessions: OrderedDict[str, str] = OrderedDict()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        request, access = Request(scope, receive), self._access
        if access.shared and access.is_owner_key(request.query_params.get("owner")):
            # Redirected, so that the key does not stay in the address bar.
            response: Response = RedirectResponse(
                "./", 303, {"set-cookie": access.set_cookie(OWNER)}
            )
            return await response(scope, receive, send)
        known = OWNER
        if access.shared and not access.is_owner_key(request.headers.get(OWNER_HEADER)):
            known = access.visitor(request.cookies.get(COOKIE)) or ""
        visitor = known or new_visitor()
        scope.setdefault("state", {})["visitor"] = visitor
        route = scope["path"].removeprefix(_API)
        uploading, answer = route == "upload", b""

        async def reply(message: Message) -> None:
            nonlocal uploading, answer
            if message["type"] == "http.response.start":
                uploading &= message["status"] == 200
                headers = MutableHeaders(scope=message)
                if not known and not route.startswith(("/assets/", "/static/")):
                    headers.append("set-cookie", access.set_cookie(visitor))
                if route.startswith("file="):
                    headers["cache-control"] = "private"
            elif uploading:
                answer += message.get("body", b"")
                for path in () if message.get("more_body") else json.loads(answer):
                    self._uploads.received(visitor, path)
            await send(message)

        with contextlib.ExitStack() as stack:
            try:
                receive = await self._check(request, route, visitor) or receive
                if uploading:
                    self._admit_upload(request, visitor, stack)
            except _Refused as refusal:
                return await refusal.response(uploading)(scope, receive, send)
            return await self._app(scope, receive, reply)

    def _admit_upload(self, request: Request, visitor: str, stack: contextlib.ExitStack) -> None:
        """It may hold many files. Gradio checks the size of each."""
        if not (length := request.headers.get("content-length", "")).isdecimal():
            raise _Refused(413, "An upload must state its length.")
        try:
            stack.enter_context(self._uploads.receiving(visitor, int(length)))
        except StudioError as cause:
            raise _Refused(413 if isinstance(cause, BadInput) else 507, str(cause)) from None

    async def _check(self, request: Request, route: str, visitor: str) -> Receive | None:
        """Raises _Refused. If it has read the body, it returns a way to read it again."""
        if route == "/login" or route == "/login/":
            return _replay(await _body(request), request.receive)
        if _PAGES.fullmatch(route) or _PLAIN.fullmatch(route):
            return None
        if route == "upload" or route.startswith(f"/{picture_routes.PREFIX}"):
            return None
        if route.startswith("file="):
            self._check_file(visitor, route.removeprefix("file="))
        elif route == "queue/data":
            for session in request.query_params.getlist("session_hash"):
                self._claim(session, visitor)
        elif request.method == "POST" and _WITH_BODY.fullmatch(route):
            body = await _body(request)
            self._check_body(body, visitor)
            return _replay(body, request.receive)
        elif request.method == "GET" and (match := _WITH_SESSION.fullmatch(route)):
            self._claim(match[1], visitor)
        else:
            raise _Refused(404, "Not Found")
        return None

    def _check_body(self, body: bytes, visitor: str) -> None:
        try:
            content = json.loads(body)
            session, paths = content.get("session_hash"), list(_paths(content))
        except (ValueError, AttributeError, RecursionError):
            raise _Refused(400, "The body must be a JSON object.") from None
        if session is not None:
            self._claim(str(session), visitor)
        for path in paths:
            self._check_file(visitor, path)

    def _check_file(self, visitor: str, path: object) -> None:
        if not (isinstance(path, str) and self._files.may_read(visitor, path)):
            raise _Refused(403, "That is not a file of yours. Upload it; URLs are not fetched.")

    def _claim(self, session: str, visitor: str) -> None:
        """A page's stream of results belongs to whoever used its name first."""
        if self._sessions.setdefault(session, visitor) != visitor:
            raise _Refused(403, "That page belongs to another visitor. Reload it.")
        self._sessions.move_to_end(session)
        if len(self._sessions) > _MAX_SESSIONS:
            self._sessions.popitem(last=False)


async def _body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_JSON_BYTES:
            raise _Refused(413, "The request is too large. Send files as uploads.")
    return body


def _replay(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    return again


def _paths(value: Any) -> Iterator[object]:
    """Everything that Gradio would take for a file: it opens or downloads it before any handler."""
    if isinstance(value, dict):
        if "path" in value:
            yield value["path"]
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _paths(item)
