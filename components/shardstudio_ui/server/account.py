"""Giving a key and logging out, and the cookies and the script that go with them."""

import asyncio
import contextlib
import logging
import re
from dataclasses import replace
from html import escape

from gradio.route_utils import get_hostname, is_cross_origin_browser_request
from starlette.datastructures import MutableHeaders, QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import Message, Send

from shardstudio.engine import OWNER
from shardstudio.errors import StudioError
from shardstudio.settings import ASSETS
from shardstudio.store import Store
from shardstudio_ui.server.access import LOGOUT_COOKIE, Access, Caller
from shardstudio_ui.server.routes import read_body

# assets/head-access.html reads these two headers, and asks this route.
ENDED_HEADER = "x-shard-ended"
_ROLE_HEADER = "x-shard-role"
_PROBE = "/studio/cookie"
_LOGIN_COOKIES = "access-token-"  # how the names of Gradio's two begin
_log = logging.getLogger(__name__)
_SAME_FOR_ALL = ("/assets/", "/static/", "/studio/page/")
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Shard Studio</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<body style="max-width: 34em; margin: 4em auto; padding: 0 1em; font: 16px/1.5 system-ui">
<h1>Shard Studio</h1><p role="alert">{}</p><p>{}</p>
"""
_LOG_OUT_QUESTION = _PAGE.format(
    "Another site sent you here. Do you want to log out?",
    '<a href="logout">Log out</a> or <a href="./">stay logged in</a>',
)
# A key that is typed here stays out of the browser's history.
_FORM = (
    '<form method="post"><input name="key" type="password" aria-label="{}" autofocus '
    'autocomplete="off"> <button>{}</button></form>'
)
_OWNER_FORM = _PAGE.format(
    "Give the owner key.",
    _FORM.format("Owner key", "Become the owner"),
)
_API_KEY_FORM = _PAGE.format(
    "Give an API key. This browser then shows that key's jobs and History.",
    _FORM.format("API key", "Use this key"),
)
_WRONG_API_KEY = "That API key is wrong. Use one of those in --api-keys."
_MOST_FORM_BYTES = 4096


def wrong_key_text(access: Access) -> str:
    if access.owner_key is None:
        return "This Space has no owner key. Set the secret SHARD_OWNER_KEY, and restart it."
    return (
        "That owner key is wrong. Use the one in --owner-key or SHARD_OWNER_KEY, or else the one "
        "that the server printed at its last start."
    )


class Account:
    def __init__(self, access: Access, store: Store) -> None:
        self._access, self._store = access, store
        self._script = (ASSETS / "head-access.html").read_bytes()

    async def answer(self, request: Request, caller: Caller) -> Response | None:
        """None, unless the request is for one of its own routes."""
        path = request.scope["path"]
        if path == "/" and self._access.shared and "owner" in request.query_params:
            if key := request.query_params["owner"] or await _posted_key(request):
                if not self._access.is_owner_key(key):
                    return _wrong_key(wrong_key_text(self._access))
                return await self._become(OWNER, caller)
            return HTMLResponse(_OWNER_FORM)
        if path == "/" and self._access.shared and "key" in request.query_params:
            # Never from the address, or a link could make its reader share a stranger's History.
            if request.method != "POST":
                return HTMLResponse(_API_KEY_FORM)
            if holder := self._access.holder_of(await _posted_key(request)):
                return await self._become(holder, caller)
            return _wrong_key(_WRONG_API_KEY)
        if path == "/logout":
            return await self._log_out(request, caller)
        if path == _PROBE:
            return JSONResponse({"kept": caller.has_cookie}, headers={"cache-control": "no-store"})
        return None

    def replying(self, request: Request, caller: Caller, send: Send) -> Send:
        """Adds to Gradio's answer what the browser needs to know of itself."""
        if not self._access.needs_cookies:
            return send
        # Gradio leaves a page's own head out of the login form, where the script is needed too.
        lacks_script = request.scope["path"] == "/" and request.method == "GET"

        async def reply(message: Message) -> None:
            nonlocal lacks_script
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                self._add_headers(headers, request, caller)
                if lacks_script:
                    del headers["content-length"]
            elif lacks_script:
                script = self._script.replace(b"LAST_LOGOUT", _last_logout(request).encode())
                message["body"] = message["body"].replace(b"</head>", script + b"</head>", 1)
                lacks_script = False
            await send(message)

        return reply

    def _add_headers(self, headers: MutableHeaders, request: Request, caller: Caller) -> None:
        if request.scope["path"].startswith(_SAME_FOR_ALL):  # those are cached
            return
        # Clear-Site-Data would not do, as browsers ignore it over plain HTTP.
        headers["cache-control"] = "no-store"
        if self._access.embedded:
            headers.raw[:] = [(name, _partitioned(name, value)) for name, value in headers.raw]
        if request.method == "POST":
            headers[_ROLE_HEADER] = {None: "visitor", OWNER: "owner"}.get(caller.holder, "key")
        if not (caller.has_cookie or _cookies_are_withheld(request)):
            headers.append("set-cookie", self._access.set_cookie(caller))

    async def _become(self, holder: str, caller: Caller) -> Response:
        try:
            await asyncio.to_thread(self._store.inputs.share, caller.browser, holder)
        except OSError as error:  # an open form then says that its picture is no longer stored
            _log.warning("A visitor's input pictures were not passed on: %s", error)
        cookie = self._access.set_cookie(replace(caller, holder=holder))
        # Redirected, so that the key does not stay in the address bar.
        return RedirectResponse("./", 303, {"set-cookie": cookie})

    async def _log_out(self, request: Request, caller: Caller) -> Response:
        """Gradio's own route would log out everyone, since they all have one user name."""
        if not self._access.needs_cookies:
            return RedirectResponse("./", 303)
        if _is_sent_by_another_site(request):  # a visitor's History goes with the cookie
            return HTMLResponse(_LOG_OUT_QUESTION, headers={"x-frame-options": "DENY"})
        with contextlib.suppress(StudioError, OSError):  # nothing may keep a browser logged in
            await asyncio.to_thread(self._store.eraser.forms_emptied, caller.visitor)
        headers = {"clear-site-data": '"cache"', "cache-control": "no-store"}
        response, cookies = RedirectResponse("./", 303, headers), []
        for name, token in request.cookies.items():
            if name.startswith(_LOGIN_COOKIES) and name.endswith(request.app.cookie_id):
                request.app.tokens.pop(token, None)
                response.delete_cookie(name)  # on a Space, only one of the two is partitioned
                cookies.append(self._access.cookie_header(name, "", 0))
        for cookie in (*cookies, *self._access.cookies_after_logout()):
            response.headers.append("set-cookie", cookie)
        return response


def _wrong_key(text: str) -> Response:
    return HTMLResponse(_PAGE.format(escape(text), '<a href="./">Go on without it</a>'), 403)


async def _posted_key(request: Request) -> str:
    form = await read_body(request, _MOST_FORM_BYTES)
    return QueryParams(form or b"").get("key", "")


def _last_logout(request: Request) -> str:
    """It goes into a script."""
    mark = request.cookies.get(LOGOUT_COOKIE, "")
    return mark if re.fullmatch("[0-9a-f]{32}", mark) else ""


def _is_sent_by_another_site(request: Request) -> bool:
    headers = request.headers
    if "sec-fetch-site" in headers or "referer" not in headers:
        return is_cross_origin_browser_request(request)
    own = (get_hostname(headers.get(name, "")) for name in ("host", "x-forwarded-host"))
    return get_hostname(headers["referer"]) not in own  # over plain HTTP, that is all there is


def _partitioned(header: bytes, value: bytes) -> bytes:
    """A browser that blocks third-party cookies keeps a frame's only if they are partitioned."""
    is_for_frames = header == b"set-cookie" and b"samesite=none" in value.lower()
    return value + b"; Partitioned" if is_for_frames else value


def _cookies_are_withheld(request: Request) -> bool:
    """Gradio drops those that another site's page sends. A new one would replace the real one."""
    is_navigation = request.headers.get("sec-fetch-mode") == "navigate"
    return is_cross_origin_browser_request(request) and not is_navigation
