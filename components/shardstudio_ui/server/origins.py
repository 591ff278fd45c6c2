"""Where a request comes from: this machine, a proxy, or another site's page."""

import re

from gradio.route_utils import get_hostname, is_cross_origin_browser_request
from starlette.requests import Request

from shardstudio.settings import is_loopback

ANOTHER_SITE = "Another site's page may not act here. Open the app's own address."
_HOST = re.compile(r"(?:https?://)?(\[[0-9a-f:.]+\]|[\w.-]+)(?::\d+)?(?:/.*)?")
_PROXY_HEADER = re.compile(
    r"via|forwarded(-.*)?|x-(forwarded|original|envoy|proxy|cluster)(-.*)?|(.*-)?(real|client)-ip"
    r"|(cf|tailscale|ngrok)-.*|x-gradio-server|cdn-loop|x-scheme|remote-user|x-auth-request-.*"
)
_REMEDY = (
    "Open it as localhost. To serve it to others, start it with --public, and with --auth for a "
    "login; its owner key then makes you the owner."
)


def is_act_of_another_site(request: Request) -> bool:
    return request.method not in ("GET", "HEAD") and is_cross_origin_browser_request(request)


def workstation_refusal(request: Request) -> str | None:
    """Why a request may not be the owner's own: one of a program or a page on this machine."""
    if not _names_this_machine(request.headers.get("host", "")):
        # As after DNS rebinding, where another site's name leads here.
        return f"This Shard Studio is private, and answers to no other host name. {_REMEDY}"
    if _is_forwarded(request):
        return f"This Shard Studio is private, and answers no proxy or tunnel. {_REMEDY}"
    # A workstation asks for no cookie, and Gradio lets any site read from such as [::1].
    origin = request.headers.get("origin")
    could_read = origin is not None and is_cross_origin_browser_request(request)
    is_local = is_loopback(get_hostname(origin or ""))
    if (could_read or is_act_of_another_site(request)) and not is_local:
        return ANOTHER_SITE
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
