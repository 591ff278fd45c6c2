"""Tells whether a request to a workstation was made on it, as only that is the owner's."""

import re

from starlette.requests import Request

from shardstudio.settings import is_loopback

_HOST = re.compile(r"(?:https?://)?(\[[0-9a-f:.]+\]|[\w.-]+)(?::\d+)?(?:/.*)?")
_PROXY_HEADER = re.compile(
    r"via|forwarded(-.*)?|x-(forwarded|original|envoy|proxy|cluster)(-.*)?|(.*-)?(real|client)-ip"
    r"|(cf|tailscale|ngrok)-.*|x-gradio-server|cdn-loop|x-scheme|remote-user|x-auth-request-.*"
)
_REMEDY = (
    "Open it as localhost. To serve it to others, start it with --public, and with --auth for a "
    "login; its owner key then makes you the owner."
)


def refusal(request: Request) -> str | None:
    """Why it may not be the owner's."""
    if not _names_this_machine(request.headers.get("host", "")):
        # As after DNS rebinding, where another site's name leads here.
        return f"This Shard Studio is private, and answers to no other host name. {_REMEDY}"
    if _is_forwarded(request):
        return f"This Shard Studio is private, and answers no proxy or tunnel. {_REMEDY}"
    return None


def _is_forwarded(request: Request) -> bool:
    headers = request.headers
    if any(_PROXY_HEADER.fullmatch(name) for name in headers):
        return True
    # A bare proxy_pass of nginx adds no header and replaces Host, but it speaks HTTP/1.0.
    if request.scope["http_version"] == "1.0":
        return True
    # The browser takes its page's address for ours, so something stands between.
    is_own_page = headers.get("sec-fetch-site") == "same-origin"
    page = headers.get("referer") or headers.get("origin", "null")
    return is_own_page and page != "null" and not _names_this_machine(page)


def _names_this_machine(address: str) -> bool:
    """Any port will do, as `ssh -L` may choose another."""
    if not (match := _HOST.fullmatch(address.lower())):
        return False
    return is_loopback(match[1]) or match[1].endswith(".localhost")
