"""Stands in front of Gradio. It names each visitor, and closes what Gradio leaves open."""

import contextlib
import difflib
import errno
import json
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pydantic
from cachetools import LRUCache
from gradio.data_classes import CancelBody, PredictBody, ResetBody, SimplePredictBody
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardstudio.engine import OWNER
from shardstudio.errors import BadInput, StudioError
from shardstudio.units import MIB
from shardstudio_ui.files import Files, Uploads
from shardstudio_ui.server.access import COOKIE, OWNER_HEADER, Access, Caller
from shardstudio_ui.server.account import ENDED_HEADER, Account, wrong_key_text
from shardstudio_ui.server.origins import ANOTHER_SITE, is_act_of_another_site, workstation_refusal
from shardstudio_ui.server.routes import LIVE_PATH, PREFIX, is_logged_out, read_body

# Only these are served, so a route that a later Gradio adds is closed until it is listed.
_PAGES = re.compile(
    r"/(|config/?|login/?|theme\.css|favicon\.ico|robots\.txt|manifest\.json"
    r"|(assets|static|svelte)/[\w./@-]+)"  # on Windows, Gradio would serve C:name from that drive
)
_PLAIN = re.compile(
    r"info/?|openapi\.json|app_id/?|user/?|login_check/?|startup-events|upload_progress"
)
_WITH_BODY = re.compile(r"queue/join|cancel|reset/?|call/(v2/)?\w+/?")
_WITH_SESSION = re.compile(r"(?:heartbeat|call/(?:v2/)?\w+)/([\w-]+)")
_FOR_PROGRAMS = re.compile(r"/health|/v1(/.*)?")
_API = "/gradio_api/"
_MAX_JSON_BYTES = 2 * MIB
_MAX_SESSIONS = 20_000
_CALL = re.compile(r"call/(v2/)?(\w+)")
_BODIES = {"queue/join": PredictBody, "cancel": CancelBody, "reset": ResetBody}


class _Refused(Exception):
    def __init__(self, status: int, reason: str, headers: dict[str, str] | None = None) -> None:
        self._status, self._reason, self._headers = status, reason, headers

    def response(self, as_text: bool) -> Response:
        if as_text:
            return PlainTextResponse(self._reason, self._status)
        content = {"detail": self._reason, "error": self._reason}
        return JSONResponse(content, self._status, self._headers)


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        files: Files,
        uploads: Uploads,
        account: Account,
        openai_api: ASGIApp,
    ) -> None:
        self._app, self._access, self._files, self._uploads = app, access, files, uploads
        self._account, self._openai_api = account, openai_api
        self._sessions: LRUCache[str, str] = LRUCache(_MAX_SESSIONS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        if _FOR_PROGRAMS.fullmatch(scope["path"]):  # which has a gate of its own
            return await self._openai_api(scope, receive, send)
        request, route = Request(scope, receive), scope["path"].removeprefix(_API)
        uploading = route == "upload"
        with contextlib.ExitStack() as stack:
            try:
                caller = self._caller(request)
                if response := await self._account.answer(request, caller):
                    return await response(scope, receive, send)
                receive = await self._check(request, route, caller) or receive
                if uploading:
                    self._admit_upload(request, caller.visitor, stack)
            except _Refused as refusal:
                # The page shows an upload's answer as it is, and so does a browser a page's.
                as_text = uploading or request.headers.get("accept", "").startswith("text/html")
                return await refusal.response(as_text)(scope, receive, send)
            scope.setdefault("state", {})["visitor"] = caller.visitor
            send = self._account.replying(request, caller, send)
            send = self._replying(route, caller.visitor, send)
            return await _gradios_answer(self._app, route, scope, receive, send)

    def _caller(self, request: Request) -> Caller:
        access = self._access
        # Gradio asks for that route itself, through whatever proxy the environment names.
        is_open = access.shared or request.scope["path"] == f"{_API}startup-events"
        if not is_open and (reason := workstation_refusal(request)):
            raise _Refused(403, reason)
        if access.shared and (key := request.headers.get(OWNER_HEADER)):
            if not access.is_owner_key(key):
                raise _Refused(403, wrong_key_text(access))
            return Caller(OWNER, OWNER)
        if access.shared and is_act_of_another_site(request):
            raise _Refused(403, ANOTHER_SITE)
        return access.caller(request.cookies.get(COOKIE))

    def _replying(self, route: str, visitor: str, send: Send) -> Send:
        uploading, answer = route == "upload", b""

        async def reply(message: Message) -> None:
            nonlocal uploading, answer
            if message["type"] == "http.response.start":
                uploading &= message["status"] == 200
                if route.startswith("file="):
                    MutableHeaders(scope=message)["cache-control"] = "private"
            elif uploading:
                answer += message.get("body", b"")
                for path in () if message.get("more_body") else json.loads(answer):
                    self._uploads.received(visitor, path)
            await send(message)

        return reply

    def _admit_upload(self, request: Request, visitor: str, stack: contextlib.ExitStack) -> None:
        """It may hold many files. Gradio checks the size of each."""
        if not (length := request.headers.get("content-length", "")).isdecimal():
            raise _Refused(413, "An upload must state its length.")
        try:
            stack.enter_context(self._uploads.receiving(visitor, int(length)))
        except StudioError as cause:
            raise _Refused(413 if isinstance(cause, BadInput) else 507, str(cause)) from None

    async def _check(self, request: Request, route: str, caller: Caller) -> Receive | None:
        """Raises _Refused. If it has read the body, it returns a way to read it again."""
        if route in ("/login", "/login/"):
            return _replay(await _body(request), request.receive)
        if _PAGES.fullmatch(route) or _PLAIN.fullmatch(route):
            return None
        if route.startswith(f"/{PREFIX}") and route != LIVE_PATH:
            return None  # these check the login themselves
        if await is_logged_out(request):  # before anything is done for it
            raise _Refused(401, "Log in first.")
        if route in ("queue/data", LIVE_PATH):
            for session in request.query_params.getlist("session_hash"):
                self._claim(session, caller)
            return None
        if route == "upload":
            return None
        if route.startswith("file="):
            self._check_file(caller.visitor, route.removeprefix("file="))
        elif request.method == "POST" and _WITH_BODY.fullmatch(route):
            body = await _body(request)
            if "json" not in request.headers.get("content-type", "").lower():
                raise _Refused(400, "Send the body with Content-Type: application/json.")
            self._check_body(request.app.get_blocks(), route, body, caller)
            return _replay(body, request.receive)
        elif request.method == "GET" and (match := _WITH_SESSION.fullmatch(route)):
            self._claim(match[1], caller)
        else:
            raise _Refused(404, "Not Found")
        return None

    def _check_body(self, blocks: Any, route: str, body: bytes, caller: Caller) -> None:
        try:
            content = json.loads(body.decode())
            session, paths = content.get("session_hash"), list(_paths(content))
        except (ValueError, AttributeError, RecursionError):
            raise _Refused(400, "The body must be a JSON object, in UTF-8.") from None
        if session is not None:
            if not str(session).isprintable():
                raise _Refused(422, "In the body, session_hash is wrong. Use letters and digits.")
            self._claim(str(session), caller)
        for path in paths:
            self._check_file(caller.visitor, path)
        try:
            _check_call(blocks, route, content)
        except BadInput as error:
            status = 404 if isinstance(error, _NoSuchEndpoint) else 422
            raise _Refused(status, str(error)) from None

    def _check_file(self, visitor: str, path: object) -> None:
        if not (isinstance(path, str) and self._files.may_read(visitor, path)):
            raise _Refused(403, "That is not a file of yours. Upload it; URLs are not fetched.")

    def _claim(self, session: str, caller: Caller) -> None:
        """A page's stream of results belongs to whoever used its name first.

        It passes to the owner with its browser, but never back, as it then holds the owner's state.
        """
        holder = self._sessions.setdefault(session, caller.visitor)
        if holder not in (caller.visitor, caller.browser):
            reason = "That page belongs to another visitor. Reload it."
            raise _Refused(403, reason, {ENDED_HEADER: "owner" if holder == OWNER else "visitor"})
        self._sessions[session] = caller.visitor


async def _body(request: Request) -> bytes:
    if (body := await read_body(request, _MAX_JSON_BYTES)) is None:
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


class _NoSuchEndpoint(BadInput):
    pass


def _check_call(blocks: Any, route: str, body: Mapping[str, Any]) -> None:
    """Raises BadInput for a wrong shape, most of which Gradio would answer with a bare 500.

    ``route`` is what follows /gradio_api/.
    """
    route = route.removesuffix("/")
    if call := _CALL.fullmatch(route):
        is_by_name = bool(call[1])
        function = _named(blocks, call[2], only_public=is_by_name)
        if is_by_name:
            _check_names(function, body)
        else:
            _check_count(function, _parsed(SimplePredictBody, body).data)
        return
    parsed = _parsed(_BODIES[route], body)
    if isinstance(parsed, PredictBody):
        if parsed.fn_index not in blocks.fns:
            raise _NoSuchEndpoint(f"The fn_index {parsed.fn_index} is no endpoint's. See /config.")
        if parsed.batched:
            raise BadInput("A call cannot be batched. Use the argument count.")
        _check_count(blocks.fns[parsed.fn_index], parsed.data)


async def _gradios_answer(
    app: ASGIApp, route: str, scope: Scope, receive: Receive, send: Send
) -> None:
    """With a reason for the wrong calls that only Gradio finds out."""
    try:
        await app(scope, receive, send)
    except (TypeError, OSError) as error:
        if route != "upload":
            raise
        reason, status = "Send each as a file in the field files, as with -F files=@a.png", 400
        if isinstance(error, OSError):
            reason, status = str(error.strerror), 400 if error.errno == errno.ENAMETOOLONG else 507
        await PlainTextResponse(f"The upload failed. {reason}.", status)(scope, receive, send)
    except RuntimeError as error:
        if not isinstance(error.__cause__, HTTPException):
            raise
        # It has said in the stream that it knows no such call, but has not ended the stream.
        await send({"type": "http.response.body", "body": b""})


def _named(blocks: Any, name: str, only_public: bool) -> Any:
    public = [f.api_name for f in blocks.fns.values() if _is_public(f)]
    found = next((f for f in blocks.fns.values() if f.api_name == name), None)
    if found is None or (only_public and name not in public):
        raise _NoSuchEndpoint(
            f"There is no endpoint {reprlib.repr(name)}. Use {', '.join(public)}."
        )
    return found


def _is_public(function: Any) -> bool:
    return function.fn is not None and function.api_visibility == "public"


def _parsed(shape: Any, body: Mapping[str, Any]) -> Any:
    try:
        return shape.model_validate(body)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise BadInput(f"In the body, {problem['loc'][0]} is wrong: {problem['msg']}.") from None


def _parameters(function: Any) -> list[Any]:
    """Without the first, which is the caller."""
    return list(function.fn.__signature__.parameters.values())[1:]


def _check_names(function: Any, body: Mapping[str, Any]) -> None:
    parameters = _parameters(function)
    known = [parameter.name for parameter in parameters]
    for name in body:
        if name not in known and name != "oauth_token":  # which clients of a Space may add
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
            raise BadInput(
                f"/{function.api_name} has no argument {reprlib.repr(name)}. "
                + (f"Did you mean {close[0]}? " if close else "")
                + f"It takes {', '.join(known) or 'none'}."
            )
    for parameter in parameters:
        if parameter.default is parameter.empty and parameter.name not in body:
            raise BadInput(f"/{function.api_name} needs the argument {parameter.name}.")


def _check_count(function: Any, values: Sequence[Any]) -> None:
    if _is_public(function) and len(values) > len(function.inputs):
        names = ", ".join(parameter.name for parameter in _parameters(function)) or "none"
        raise BadInput(
            f"/{function.api_name} was given {len(values)} arguments, which is too many. It takes "
            f"{names}."
        )
