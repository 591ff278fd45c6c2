"""Who a request is from: a visitor is a signed cookie or a key, and the owner knows a secret.

It must not import Gradio, as it runs before Gradio's variables are set.
"""

import functools
import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from shardstudio import drafts
from shardstudio.engine import OWNER
from shardstudio.errors import BadInput
from shardstudio.settings import Settings

COOKIE = "shard_visitor"
LOGOUT_COOKIE = "shard_logout"  # new at each logout, so that a page can tell that there was one
OWNER_HEADER = "x-shard-owner"
_SECRET_BYTES = 32
_COOKIE_SECONDS = 365 * 24 * 3600


@dataclass(frozen=True)
class Caller:
    browser: str  # its name as a visitor, which it keeps while it has a key
    holder: str | None = None  # whose key it has given: the owner's, or a visitor's
    has_cookie: bool = True

    @property
    def visitor(self) -> str:
        return self.holder or self.browser


@dataclass(frozen=True)
class Access:
    shared: bool
    login: tuple[str, str] | None
    owner_key: str | None
    embedded: bool  # a Space shows the page in a frame on another site
    secret: bytes
    api_keys: tuple[str, ...] = ()
    start: str = field(default_factory=secrets.token_hex)  # differs in each run of the server

    @functools.cached_property
    def _keys(self) -> dict[str, str]:
        """By their holders. A key's visitor is the same after a restart."""
        keys = {self._sign(f"key:{key}")[:32]: key for key in self.api_keys}
        return keys | ({OWNER: self.owner_key} if self.owner_key else {})

    def holder_of(self, text: str) -> str | None:
        keys = self._keys.items()
        return next((who for who, key in keys if _is_same(text, key)), None)

    def is_owner_key(self, text: str) -> bool:
        return self.holder_of(text) == OWNER

    @property
    def needs_cookies(self) -> bool:
        return self.shared or self.login is not None

    def caller(self, cookie: str | None) -> Caller:
        """A cookie holds a browser's name, its signature, and for a key's holder a second one."""
        parts = (cookie or "").split(".")
        name, signature, of_a_key = [*parts, "", ""][:3]
        usual = None if self.shared else OWNER
        if not (re.fullmatch("[0-9a-f]{32}", name) and self._is_signed(name, signature)):
            return Caller(_new_name(), usual, has_cookie=False)
        holders = (who for who in self._keys if self._is_signed(self._as(who, name), of_a_key))
        return Caller(name, usual or next(holders, None))

    def set_cookie(self, caller: Caller) -> str:
        parts = [caller.browser, self._sign(caller.browser)]
        if caller.holder and self.shared:
            parts.append(self._sign(self._as(caller.holder, caller.browser)))
        return self.cookie_header(COOKIE, ".".join(parts), _COOKIE_SECONDS)

    def cookies_after_logout(self) -> list[str]:
        """The browser becomes a visitor that nobody has been."""
        mark = self.cookie_header(LOGOUT_COOKIE, _new_name(), _COOKIE_SECONDS)
        return [self.set_cookie(Caller(_new_name())), mark]

    def cookie_header(self, name: str, value: str, seconds: int) -> str:
        scope = "SameSite=None; Secure; Partitioned" if self.embedded else "SameSite=Lax"
        return f"{name}={value}; Path=/; Max-Age={seconds}; HttpOnly; {scope}"

    def _as(self, holder: str, browser: str) -> str:
        # With the key in it, changing the key ends every cookie that was got with it.
        text = f"{browser}:{holder}:{self._keys[holder]}"
        # A restart ends every login, and the next to log in at that browser may be someone else.
        return f"{text}:{self.start}" if self.login else text

    def _is_signed(self, text: str, signature: str) -> bool:
        return _is_same(signature, self._sign(text))

    def _sign(self, text: str) -> str:
        return hmac.new(self.secret, text.encode(), hashlib.sha256).hexdigest()


def _is_same(text: str, secret: str) -> bool:
    return hmac.compare_digest(text.encode(), secret.encode())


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
    elif login and not (key or settings.shared):  # or programs would have no way in
        key = secrets.token_urlsafe(18)
        made.append(f"Programs need this API key (or use --owner-key): {key}")
    _check_api_keys(settings)
    secret = _secret(settings.data_dir / ".cookie-secret") if settings.shared else b""
    return Access(settings.shared, login, key, settings.on_space, secret, settings.api_keys), made


def _check_api_keys(settings: Settings) -> None:
    if settings.api_keys and not settings.shared:
        raise BadInput(
            "--api-keys are for visitors, and this server has none. Add --public, or leave them "
            "out: a program on this machine may then use any key."
        )
    if settings.owner_key in settings.api_keys:
        raise BadInput("One of --api-keys is also the --owner-key. Give visitors other keys.")
    if not all(re.fullmatch("[!-~]+", key) for key in settings.api_keys):
        raise BadInput("One of --api-keys cannot be sent in a header. Use letters and digits.")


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
