"""Errors in OpenAI's shape, each with its true status."""

import math
import reprlib
from collections.abc import Mapping

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from shardstudio.engine import Engine
from shardstudio.errors import BadInput, OverQuota, QueueFull, StudioError, without_secrets
from shardstudio_ui.api.jobs import JobCancelled

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_USUAL_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 5, 60  # OpenAI's clients give up beyond 120
_ROUTES = "POST /v1/images/generations, POST /v1/images/edits or GET /v1/models"


class Refusal(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        self.code, self.param = code, param

    def response(self) -> Response:
        status, headers = self.status_code, dict(self.headers or {})
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        # A message may quote a lone surrogate, which JSON allows and UTF-8 does not.
        message = self.detail.encode(errors="replace").decode()
        error = {"message": message, "type": kind, "param": self.param, "code": self.code}
        if "retry-after" not in headers:  # or OpenAI's clients would run a failed job three times
            headers["x-should-retry"] = "false"
        return JSONResponse({"error": error}, status, headers)


def refusal_of(error: Exception, request: Request, engine: Engine) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, StudioError):
        return _of_our_error(error, engine)
    if isinstance(error, RequestValidationError):
        return _of_a_wrong_body(error, request)
    if not isinstance(error, HTTPException):
        return Refusal(500, "That failed in the server. Its log has the cause.")
    if error.status_code in (404, 405):
        message = f"There is no such route. Use {_ROUTES}."
        return Refusal(error.status_code, message, "unknown_url", headers=error.headers)
    if isinstance(cause := error.__cause__, OSError):  # from the file that takes a large upload
        return Refusal(507, f"The upload failed. {cause.strerror}.")
    return Refusal(error.status_code, f"The body cannot be read: {error.detail}")


def _of_our_error(error: StudioError, engine: Engine) -> Refusal:
    message = without_secrets(str(error))
    if isinstance(error, QueueFull):
        # A place comes free about as often as a job ends.
        seconds = engine.last_done.seconds if engine.last_done else _USUAL_WAIT_SECONDS
        wait = min(max(1, math.ceil(seconds)), _LONGEST_WAIT_SECONDS)
        return Refusal(429, message, "rate_limit_exceeded", headers={"retry-after": str(wait)})
    if isinstance(error, OverQuota):
        return Refusal(429, message, "insufficient_quota")
    if isinstance(error, BadInput):
        return Refusal(400, message)
    if isinstance(error, JobCancelled):
        return Refusal(409, message, "cancelled")
    return Refusal(500 if engine.is_healthy else 503, message)


def _of_a_wrong_body(error: RequestValidationError, request: Request) -> Refusal:
    problem, content_type = error.errors()[0], request.headers.get("content-type", "").lower()
    name = problem["loc"][1] if len(problem["loc"]) > 1 else None
    if request.url.path.endswith("/edits"):
        if not content_type.startswith("multipart/form-data"):
            return Refusal(400, "Send an edit as multipart/form-data, with its pictures as files.")
        if name is None:
            return Refusal(400, f"The form cannot be read: {problem['msg']}.")
    elif not isinstance(name, str):
        return Refusal(400, "Send a JSON object, with Content-Type: application/json.")
    if problem["type"] == "missing":
        return Refusal(400, f"The field {name} is missing.", "missing_required_parameter", name)
    if name in ("image", "mask"):
        message = f"Send {name} as a file, as with -F {name}=@a.png. URLs are not fetched."
    elif name == "loras":
        message = 'Give loras as a map of names to weights, such as {"style.safetensors": 0.8}.'
    else:
        message = f"The value of {name} is {reprlib.repr(problem['input'])}. {problem['msg']}."
    return Refusal(400, message, "invalid_value", name)
