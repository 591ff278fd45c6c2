"""Who a request is from: a visitor is a signed cookie, and the owner knows a secret."""

import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from starlette.requests import Request

from shardstudio import drafts
from shardstudio.engine import OWNER
from shardstudio.errors import BadInput
from shardstudio.settings import Settings, is_loopback

COOKIE = "shard_visitor"
LOGOUT_COOKIE = "shard_logout"  # new at each logout, so that a page can tell that there was one
OWNER_HEADER = "x-shard-owner"
_SECRET_BYTES = 32
_COOKIE_SECONDS = 365 * 24 * 3600
_HOST = re.compile(r"(?:https?://)?(\[[0-9a-f:.]+\]|[\w.-]+)(?::\d+)?(?:/.*)?")
_PROXY_HEADER = re.compile(
    r"via|forwarded(-.*)?|x-(forwarded|original|envoy|proxy|cluster)(-.*)?|(.*-)?(real|client)-ip"
    r"|(cf|tailscale|ngrok)-.*|x-gradio-server|cdn-loop|x-scheme|remote-user|x-auth-request-.*"
)
_REMEDY = (
    "Open it as localhost. To serve it to others, start it with --public, and with --auth for a "
    "login; its owner key then makes you the owner."
)


@dataclass(frozen=True)
class Caller:
    browser: str  # its name as a visitor, which it keeps while it is the owner
    is_owner: bool = False
    has_cookie: bool = True

    @property
    def visitor(self) -> str:
        return OWNER if self.is_owner else self.browser


@dataclass(frozen=True)
class Access:
    shared: bool
    login: tuple[str, str] | None
    owner_key: str | None
    embedded: bool  # a Space shows the page in a frame on another site
    secret: bytes
    start: str = field(default_factory=secrets.token_hex)  # differs in each run of the server

    def is_owner_key(self, text: str | None) -> bool:
        return bool(
            text and self.owner_key and hmac.compare_digest(text.encode(), self.owner_key.encode())
        )

    @property
    def needs_cookies(self) -> bool:
        return self.shared or self.login is not None

    def caller(self, cookie: str | None) -> Caller:
        """A cookie holds a browser's name, its signature, and for the owner a second one."""
        parts = (cookie or "").split(".")
        name, signature, owners = [*parts, "", ""][:3]
        if not (re.fullmatch("[0-9a-f]{32}", name) and self._is_signed(name, signature)):
            return Caller(_new_name(), not self.shared, has_cookie=False)
        return Caller(name, self._is_signed(self._as_owner(name), owners) or not self.shared)

    def set_cookie(self, caller: Caller) -> str:
        parts = [caller.browser, self._sign(caller.browser)]
        if caller.is_owner and self.shared:
            parts.append(self._sign(self._as_owner(caller.browser)))
        return self.cookie_header(COOKIE, ".".join(parts), _COOKIE_SECONDS)

    def cookies_after_logout(self) -> list[str]:
        """The browser becomes a visitor that nobody has been."""
        mark = self.cookie_header(LOGOUT_COOKIE, _new_name(), _COOKIE_SECONDS)
        return [self.set_cookie(Caller(_new_name())), mark]

    def cookie_header(self, name: str, value: str, seconds: int) -> str:
        scope = "SameSite=None; Secure; Partitioned" if self.embedded else "SameSite=Lax"
        return f"{name}={value}; Path=/; Max-Age={seconds}; HttpOnly; {scope}"

    def _as_owner(self, browser: str) -> str:
        # With the key in it, changing the key ends every owner's cookie.
        text = f"{browser}:{OWNER}:{self.owner_key}"
        # A restart ends every login, and the next to log in at that browser may be someone else.
        return f"{text}:{self.start}" if self.login else text

    def _is_signed(self, text: str, signature: str) -> bool:
        return hmac.compare_digest(signature.encode(), self._sign(text).encode())

    def _sign(self, text: str) -> str:
        return hmac.new(self.secret, text.encode(), hashlib.sha256).hexdigest()


def _new_name() -> str:
    return secrets.token_hex(16)


def decide(settings: Settings) -> tuple[Access, list[str]]:
    """The rules for these settings, and the secrets that were made up and must be printed."""
    login, key, made = settings.auth, settings.owner_key, []
    if settings.has_login and not login:
        login = "guest", secrets.token_urlsafe(12)
        made.append(
            f"Log in as {login[0]} with the password {login[1]} (or use --auth or --public)."
        )
    # Others may be able to read a Space's log.
    if settings.shared and not (key or settings.on_space):
        key = secrets.token_urlsafe(18)
        made.append(
            f"To be the owner, add this to the address, and keep it to yourself: /?owner={key}"
        )
    secret = _secret(settings.data_dir / ".cookie-secret") if settings.shared else b""
    return Access(settings.shared, login, key, settings.on_space, secret), made


def _secret(path: Path) -> bytes:
    """Kept on disk, so that visitors find their History after a restart."""
    try:
        if path.is_file() and len(secret := path.read_bytes()) == _SECRET_BYTES:
            return secret
        secret = secrets.token_bytes(_SECRET_BYTES)
        with drafts.replacing(path, 0o600) as draft:
            draft.write_bytes(secret)
    except OSError as error:
        raise BadInput(f"--data-dir {path.parent} cannot be written: {error.strerror}.") from None
    return secret


def workstation_refusal(request: Request) -> str | None:
    """Why a request may not have been made on this machine, as only that is the owner's."""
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
