"""Stands in front of these routes, as the guard does for the page. A cookie counts for nothing."""

import asyncio
import contextlib

from fastapi.security.utils import get_authorization_scheme_param
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardstudio.engine import OWNER
from shardstudio.errors import BadInput, StudioError
from shardstudio.units import MIB, memory_text
from shardstudio_ui.files import SPARED_SECONDS, Uploads
from shardstudio_ui.openai_api.errors import Refusal
from shardstudio_ui.server.access import OWNER_HEADER, Access
from shardstudio_ui.server.origins import workstation_refusal

HEALTH, RESULTS, EDITS = "/health", "/v1/results", "/v1/images/edits"
_MOST_JSON_BYTES = 2 * MIB  # it is read into memory, where files go to the disk


class Gate:
    def __init__(self, app: ASGIApp, access: Access, uploads: Uploads, most_bytes: int) -> None:
        self._app, self._access, self._uploads, self._most_bytes = app, access, uploads, most_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope), scope["path"]
        with contextlib.ExitStack() as counted:
            try:
                # On a shared server, another site's page has no key, and so can do nothing.
                if not self._access.shared and (reason := workstation_refusal(request)):
                    raise Refusal(403, reason)
                # A result's address is its own secret, as clients fetch it without their key.
                if path != HEALTH and not path.startswith(f"{RESULTS}/"):
                    scope.setdefault("state", {})["visitor"] = self._visitor(request)
                    receive = self._counting(request, receive, counted)
            except Refusal as refusal:
                return await refusal.response()(scope, receive, send)
            try:
                return await self._app(scope, receive, send)
            finally:
                if getattr(request.state, "has_inputs", False):
                    # Its job's copies stay, so it counts for as long as the page's uploads do.
                    asyncio.get_running_loop().call_later(SPARED_SECONDS, counted.pop_all().close)

    def _visitor(self, request: Request) -> str:
        if not self._access.needs_cookies:
            return OWNER
        scheme, key = get_authorization_scheme_param(request.headers.get("authorization"))
        key = key if scheme.lower() == "bearer" else ""
        # A private Space wants Hugging Face's token as the bearer.
        if visitor := self._access.holder_of(request.headers.get(OWNER_HEADER) or key):
            return visitor
        raise Refusal(
            401,
            f"{'That key is wrong' if key else 'This server wants a key'}. Send one of its "
            "--api-keys, or its owner key, as Authorization: Bearer KEY.",
            "invalid_api_key",
            headers={"www-authenticate": "Bearer"},
        )

    def _counting(self, request: Request, receive: Receive, held: contextlib.ExitStack) -> Receive:
        """The body counts as an upload until ``held`` is closed. It need not state its length."""
        allowed_bytes = received_bytes = 0

        def allow(size_bytes: int) -> None:
            nonlocal allowed_bytes
            if size_bytes > allowed_bytes:
                self._check_size(size_bytes, request.scope["path"])
                held.close()
                try:
                    held.enter_context(self._uploads.receiving(request.state.visitor, size_bytes))
                except StudioError as cause:
                    raise Refusal(413 if isinstance(cause, BadInput) else 507, str(cause)) from None
                allowed_bytes = size_bytes

        async def counting() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            allow(received_bytes)
            return message

        allow(int(request.headers.get("content-length", 0)))
        return counting

    def _check_size(self, size_bytes: int, path: str) -> None:
        if size_bytes > self._most_bytes:
            raise Refusal(
                413,
                f"The request is over the limit of {memory_text(self._most_bytes)}. Send smaller "
                "pictures, or start with a higher --max-upload.",
            )
        if size_bytes > _MOST_JSON_BYTES and path != EDITS:
            raise Refusal(413, f"The request is too large. Send pictures as files, to {EDITS}.")
