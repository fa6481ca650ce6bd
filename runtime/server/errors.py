"""Turn an exception into an HTTP error.

Only the runtime's own messages about the request are passed on. Any other message may quote a
prompt or a secret, so the caller gets a fixed text in its place.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from fastapi import Response
from fastapi.encoders import jsonable_encoder
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from runtime import (
    BadIdentityError,
    ClosedError,
    ConflictError,
    InvalidInputError,
    ModelError,
    NotAllowedError,
    NotFoundError,
    OverloadedError,
    QuotaExceededError,
    SessionBusyError,
    SessionRuntimeError,
    StorageError,
    TurnCancelledError,
)


class Problem(BaseModel):
    """An error, in OpenAI's shape."""

    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: Problem


class ApiError(NamedTuple):
    status: int
    code: str
    message: str
    param: str | None = None

    @property
    def problem(self) -> Problem:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return Problem(
            message=self.message.encode(errors="replace").decode(),
            type=_TYPES.get(self.status, kind),
            param=self.param and self.param.encode(errors="replace").decode(),
            code=self.code,
        )


class FieldError(InvalidInputError):
    """A field that cannot be honoured."""

    def __init__(self, param: str, message: str) -> None:
        super().__init__(f"{param}: {message}")
        self.param = param


class StillOpenError(SessionRuntimeError):
    """A response cannot go on, though its turn does.

    `can_repeat` says whether the same request again would join the turn, and not start another.
    """

    def __init__(self, status: int, code: str, why: str, turn: int, can_repeat: bool) -> None:
        how = ", or repeat the request with its Idempotency-Key" if can_repeat else ""
        super().__init__(f"{why} Your message is stored as turn {turn}. Read that turn{how}.")
        self.fault = ApiError(status, code, str(self))
        self.turn = turn
        self.can_repeat = can_repeat


_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HTTP_CODES = {
    401: "invalid_api_key",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    413: "body_too_large",
}
MAX_FAULTS = 10
# The host can raise a limit. A caller cannot.
_FOR_THE_HOST = re.compile(r", or raise Limits\.\w+( or Limits\.\w+)?")
_PASSED_ON = {
    InvalidInputError: (400, "invalid_input"),
    NotAllowedError: (403, "forbidden"),
    NotFoundError: (404, "not_found"),
    ConflictError: (409, "conflict"),
    TurnCancelledError: (409, "cancelled"),
    SessionBusyError: (429, "session_busy"),
    QuotaExceededError: (429, "quota_exceeded"),
    OverloadedError: (429, "overloaded"),
}
_MODEL = {
    "context_length": ApiError(
        400, "context_length_exceeded", "The prompt is too long. Shorten it."
    ),
    "content_filter": ApiError(400, "content_filter", "The model's provider refused this content."),
    "rate_limit": ApiError(429, "model_rate_limit", "The model is at its rate limit. Try again."),
    "auth": ApiError(502, "model_auth", "The model refused this server's key. Tell its operator."),
    "quota": ApiError(502, "model_quota", "This server's quota is used up. Tell its operator."),
    "bad_request": ApiError(
        502, "model_bad_request", "The model refused the request or an option."
    ),
    "incomplete": ApiError(502, "model_incomplete", "The model's reply broke off. Try again."),
    "unavailable": ApiError(503, "model_unavailable", "The model is unavailable. Try again."),
    "timeout": ApiError(504, "model_timeout", "The model did not answer in time. Try again."),
}
INTERNAL = ApiError(500, "internal_error", "The server failed. Its operator can see why.")


def to_api_error(error: Exception) -> ApiError:
    match error:
        case StillOpenError():
            return error.fault
        case ModelError():
            return _MODEL[error.kind]
        case ClosedError():
            return ApiError(503, "closed", "The server is not running, or was stopped. Try again.")
        case StorageError():
            return ApiError(503, "storage_unavailable", "The server's storage failed. Try again.")
        case RequestValidationError():
            return _invalid(error)
        case HTTPException():
            code = _HTTP_CODES.get(error.status_code, "refused")
            return ApiError(error.status_code, code, _as_text(error.detail))
        case BadIdentityError():
            return INTERNAL
    for kind, (status, code) in _PASSED_ON.items():
        if isinstance(error, kind):
            message = _FOR_THE_HOST.sub("", str(error))
            return ApiError(status, code, message, getattr(error, "param", None))
    return INTERNAL


def _as_text(detail: object) -> str:
    if isinstance(detail, str):
        return detail
    return json.dumps(jsonable_encoder(detail), ensure_ascii=False)


def _invalid(error: RequestValidationError) -> ApiError:
    named = []
    for fault in error.errors()[:MAX_FAULTS]:
        if fault["type"] == "json_invalid":
            return ApiError(400, "invalid_input", "The body is not valid JSON.")
        name = ".".join(map(str, fault["loc"][1:]))[:200]
        if not name:
            message = "The body must be a JSON object, sent with Content-Type: application/json."
            return ApiError(400, "invalid_input", message)
        unknown = fault["type"] == "extra_forbidden"
        named.append(
            (name, "This field is not supported. Leave it out" if unknown else fault["msg"])
        )
    message = "; ".join(f"{name}: {text}" for name, text in named)
    return ApiError(400, "invalid_input", f"{message}.", named[0][0])


def to_response(error: Exception) -> Response:
    fault = to_api_error(error)
    headers: dict[str, str] = {}
    if fault.status in (429, 503):
        headers["retry-after"] = str(max(math.ceil(getattr(error, "retry_after", None) or 1), 1))
    elif fault.status == 409 or (isinstance(error, ModelError) and not error.retryable):
        # OpenAI's clients would otherwise retry, and so start a cancelled call again.
        headers["x-should-retry"] = "false"
    if isinstance(error, QuotaExceededError):
        headers["x-should-retry"] = "false"
    if isinstance(error, StillOpenError):
        headers["x-turn-number"] = str(error.turn)
        if not error.can_repeat:
            headers["x-should-retry"] = "false"
    given: Mapping[str, str] = (isinstance(error, HTTPException) and error.headers) or {}
    headers.update({name.lower(): value for name, value in given.items()})
    body = json.dumps({"error": fault.problem.model_dump()})
    return Response(body, fault.status, headers, "application/json")
