"""Checks the shape of a call. Gradio answers most wrong ones with a bare 500."""

import difflib
import errno
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic
from gradio.data_classes import CancelBody, PredictBody, ResetBody, SimplePredictBody
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from shardstudio.errors import BadInput

_CALL = re.compile(r"call/(v2/)?(\w+)")
_BODIES = {"queue/join": PredictBody, "cancel": CancelBody, "reset": ResetBody}


class NoSuchEndpoint(BadInput):
    pass


def check(blocks: Any, route: str, body: Mapping[str, Any]) -> None:
    """Raises BadInput. ``route`` is what follows /gradio_api/."""
    route = route.removesuffix("/")
    if call := _CALL.fullmatch(route):
        is_by_name, function = bool(call[1]), _named(blocks, call[2], only_public=bool(call[1]))
        if is_by_name:
            _check_names(function, body)
        else:
            _check_count(function, _parsed(SimplePredictBody, body).data)
        return
    parsed = _parsed(_BODIES[route], body)
    if isinstance(parsed, PredictBody):
        if parsed.fn_index not in blocks.fns:
            raise NoSuchEndpoint(f"The fn_index {parsed.fn_index} is no endpoint's. See /config.")
        if parsed.batched:
            raise BadInput("A call cannot be batched. Use the argument count.")
        _check_count(blocks.fns[parsed.fn_index], parsed.data)


async def answer(app: ASGIApp, route: str, scope: Scope, receive: Receive, send: Send) -> None:
    """Gradio's answer, for wrong calls that only Gradio finds out."""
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
        raise NoSuchEndpoint(f"There is no endpoint {reprlib.repr(name)}. Use {', '.join(public)}.")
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
