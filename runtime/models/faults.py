"""Tell what kind of fault a server reports, and whether trying again can help."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from runtime.errors import ErrorKind, ModelError
from runtime.models.route import Route

# These error codes decide the kind, whatever the HTTP status. The numbers are Zhipu's.
_SPECIFIC_CODES = {
    ErrorKind.CONTEXT_LENGTH: "context_length_exceeded exceed_context_size_error 1261",
    ErrorKind.CONTENT_FILTER: "content_filter content_policy_violation moderation_blocked "
    "responsibleaipolicyviolation data_inspection_failed datainspectionfailed 1301",
    ErrorKind.QUOTA: "insufficient_quota credit_balance_exhausted billing_hard_limit_reached "
    "billing_not_active billing_error enforced_spend_limit_reached arrearage "
    "1113 1304 1308 1309 1310 1311",
    ErrorKind.RATE_LIMIT: "1302 1303 1305",
    ErrorKind.UNAVAILABLE: "1312",
}
# Codes that stand in for the status of an error inside a 200.
_STATUS_CODES = {
    429: "rate_limit_exceeded rate_limit_error resource_exhausted too_many_requests",
    401: "invalid_api_key authentication_error permission_error unauthenticated permission_denied",
    400: "invalid_request_error invalid_argument not_found_error model_not_found",
    408: "timeout_error",
}
_PHRASES = {
    ErrorKind.CONTEXT_LENGTH: re.compile(
        "maximum context length|maximum model length|range of input length|prompt is too long"
        "|exceeds? .{0,30}context (size|window|length|limit)|context (size|length) .{0,10}exceeded"
        "|input token count .{0,30}exceeds"
    ),
    ErrorKind.CONTENT_FILTER: re.compile(
        "content management policy|requires moderation|was flagged|content exists risk"
        "|inappropriate content|content filtering policy"
    ),
    ErrorKind.AUTH: re.compile("api key not valid|pass a valid api key"),
}
_NO_MONEY = re.compile(
    "insufficient (balance|credits)|credit balance is too low|free allocated quota"
    "|reached your specified .{0,20}usage limits"
)
_ADVICE = {
    ErrorKind.RATE_LIMIT: "Send less, or set the model's rate_limit.",
    ErrorKind.QUOTA: "Check the account's balance and quota.",
    ErrorKind.AUTH: "Check api_key and what it may use.",
    ErrorKind.CONTEXT_LENGTH: "Shorten the message, or give the agent a TokenBudget that fits.",
    ErrorKind.CONTENT_FILTER: "The provider's moderation refused the content.",
    ErrorKind.BAD_REQUEST: "Check the model's name, base_url and options.",
}
_STALE_REASONING = re.compile(
    "invalid_encrypted_content|encrypted content .{0,80}could not be|item with id 'rs_"
    "|without its required (following|'reasoning') item"
)


class StaleReasoningError(ModelError):
    """The server refused reasoning that was sent back to it. The request may pass without that."""


def classify(route: Route, status: int, headers: Mapping[str, str], body: Any) -> ModelError:
    """Turn a server's error into a `ModelError`. `body` is parsed JSON, or else plain text."""
    message, codes = _unwrap(body)
    retry_after = _retry_after(headers)
    kind = _kind(route.host, status, codes, message.lower(), retry_after is not None)
    advice, retryable = _ADVICE.get(kind, "Try again later."), None
    if 300 <= status < 400:
        advice, retryable = "Redirects are not followed: set base_url to the final address.", False
    elif status == 407:
        # A proxy's page may quote its password, which the route does not know.
        message, advice = "the proxy refused", "Check the password in the proxy variables."
    retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
    answer = "reported an error" if status < 300 else f"answered {status}"
    words = route.quote(message).rstrip(".") or "no reason given"
    is_stale = _STALE_REASONING.search(" ".join([*codes, message.lower()]))
    return (StaleReasoningError if is_stale else ModelError)(
        f"{route.base_url} {answer} ({kind}): {words}. {advice}",
        kind=kind,
        retryable=retryable,
        retry_after=retry_after,
        status=status,
    )


def _unwrap(body: Any) -> tuple[str, list[str]]:
    """Return the innermost message, and the codes of every level."""
    message, codes = "", []
    while isinstance(body, dict | list) and body:
        if isinstance(body, list):
            body = body[0]
            continue
        for level in (body, body.get("details"), body.get("innererror")):
            if isinstance(level, dict):
                found = (level.get(name) for name in ("code", "error_code", "type", "status"))
                codes += [str(code).lower() for code in found if isinstance(code, str | int)]
        words = body.get("message") or body.get("msg")
        if isinstance(words, str):
            message, words = words, None
        body = body.get("error") or body.get("detail") or words
    if isinstance(body, str):
        message = f"{body}: {message}" if message else body
    return message or " ".join(codes), codes


def _kind(host: str, status: int, codes: list[str], message: str, has_hint: bool) -> ErrorKind:
    if status < 300:
        status = _implied_status(codes)
    if status == 402:
        # OpenRouter sends 402 with Retry-After for a limit that passes by itself.
        return ErrorKind.RATE_LIMIT if has_hint else ErrorKind.QUOTA
    if _NO_MONEY.search(message):
        return ErrorKind.QUOTA
    # DashScope gives OpenAI's code for an empty account to its limit of tokens a minute.
    if "insufficient_quota" in codes and (
        host.endswith(".aliyuncs.com") or re.search("allocated quota|aliyun|alibabacloud", message)
    ):
        return ErrorKind.RATE_LIMIT
    for kind, known in _SPECIFIC_CODES.items():
        if not set(codes).isdisjoint(known.split()):
            return kind
    for kind, phrases in _PHRASES.items():
        if phrases.search(message):
            return kind
    if status == 429:
        return ErrorKind.RATE_LIMIT
    if status in (401, 403, 407):
        return ErrorKind.AUTH
    if status == 408:
        return ErrorKind.TIMEOUT
    if 400 <= status < 500 and status != 409:
        return ErrorKind.BAD_REQUEST
    return ErrorKind.UNAVAILABLE


def _implied_status(codes: list[str]) -> int:
    for code in codes:
        if re.fullmatch("[45][0-9][0-9]", code):
            return int(code)
    for status, known in _STATUS_CODES.items():
        if not set(codes).isdisjoint(known.split()):
            return status
    return 500


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, scale in (("retry-after-ms", 1000), ("retry-after", 1)):
        try:
            seconds = float(headers.get(name, "")) / scale
        except ValueError:
            continue
        if 0 <= seconds < math.inf:
            return seconds
    try:
        date = parsedate_tz(headers.get("retry-after", ""))
        return max(0.0, mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None
