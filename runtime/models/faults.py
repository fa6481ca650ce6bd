"""Tell what kind of fault a server reports, and whether trying again can help."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from runtime.errors import ErrorKind, ModelError
from runtime.models.route import Route
from runtime.models.wire import parse

# These error codes decide the kind, whatever the HTTP status. The numbers are Zhipu's.
_SPECIFIC_CODES = {
    ErrorKind.CONTEXT_LENGTH: "context_length_exceeded exceed_context_size_error 1261",
    ErrorKind.CONTENT_FILTER: "content_filter content_policy_violation moderation_blocked "
    "responsibleaipolicyviolation data_inspection_failed datainspectionfailed 1301",
    ErrorKind.QUOTA: "insufficient_quota credit_balance_exhausted billing_hard_limit_reached "
    "billing_not_active billing_error arrearage 1113 1304 1308 1309 1310 1311",
    ErrorKind.RATE_LIMIT: "1302 1303 1305",
    ErrorKind.UNAVAILABLE: "1312",
    # The model's own tool call was malformed, and the next sample may be fine.
    ErrorKind.INCOMPLETE: "tool_use_failed output_parse_failed json_validate_failed",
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
        "|input token count .{0,30}exceeds|input is too long|too large to process"
        "|maximum prompt length"
    ),
    ErrorKind.CONTENT_FILTER: re.compile(
        "content management policy|requires moderation|was flagged|content exists risk"
        "|inappropriate content|content filtering policy"
    ),
    ErrorKind.AUTH: re.compile("api key not valid|pass a valid api key"),
    ErrorKind.BAD_REQUEST: re.compile("image input is not supported"),
}
_NO_MONEY = re.compile(
    "insufficient (balance|credits)|credit balance is too low|free allocated quota"
    "|reached your specified .{0,20}usage limits"
)
_SPEND_LIMIT = re.compile(r"\w+_spend_limit_(reached|exceeded)")
_OVER_THE_CAP = re.compile(
    r"request too large|limit:? (\d{1,12}),? .{0,40}requested:? ~?(\d{1,12})"
)
_WRONG_ADDRESS = re.compile("unexpected endpoint|<!doctype html|<html")
# A failure of the server's own that speaks of these may be an overflow in disguise.
_SIZE_WORDS = re.compile(r"\btokens\b|context (?!deadline|cancel)|too (long|large|big)|length")
# A refusal that names any other field of the request has nothing to do with the history.
_HISTORY_FIELDS = re.compile(r"(messages?|input|prompt|contents?|system|max_\w*tokens)\b")
_WAIT_IN_WORDS = re.compile(r"(?:retry|try again) (?:in|after) ((?:[\d.]{1,12} ?[a-z]+ ?){1,3})")
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(ms|milli|m|h|s)")
_SECONDS = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}
_MAX_LEVELS = 8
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


@dataclass(slots=True)
class _Report:
    """What the levels of an error's body say. The message is the innermost one."""

    message: str = ""
    codes: list[str] = field(default_factory=list)
    # The fields of the request that it names.
    fields: list[str] = field(default_factory=list)
    wait: float | None = None


def classify(route: Route, status: int, headers: Mapping[str, str], body: Any) -> ModelError:
    """Turn a server's error into a `ModelError`. `body` is parsed JSON, or else plain text."""
    report = _unwrap(body)
    message, said = report.message, report.message.lower()
    retry_after = _retry_after(headers)
    kind = _kind(route.host, status, report.codes, said, retry_after is not None)
    if retry_after is None and kind in (ErrorKind.RATE_LIMIT, ErrorKind.UNAVAILABLE):
        in_words = _WAIT_IN_WORDS.search(said)
        retry_after = report.wait or (_seconds(in_words[1]) if in_words else None)
    advice, retryable = _ADVICE.get(kind, "Try again later."), None
    may_be_history = _may_be_history(kind, status, report)
    if status in (200, 404, 405) and not report.codes and _WRONG_ADDRESS.search(said):
        kind, may_be_history = ErrorKind.BAD_REQUEST, False
        message = "a web page" if "<" in said else message
        advice = "Check base_url, which must be that of the API and often ends in /v1."
    elif 300 <= status < 400:
        advice, retryable = "Redirects are not followed: set base_url to the final address.", False
    elif status == 413 and kind is ErrorKind.BAD_REQUEST:
        advice = "Shorten the message, or send smaller attachments."
    elif status == 407:
        # A proxy's page may quote its password, which the route does not know.
        message, advice = "the proxy refused", "Check the password in the proxy variables."
    retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
    answer = "reported an error" if status < 300 else f"answered {status}"
    words = route.quote(message).rstrip(".") or "no reason given"
    is_stale = _STALE_REASONING.search(" ".join([*report.codes, said]))
    return (StaleReasoningError if is_stale else ModelError)(
        f"{route.base_url} {answer} ({kind}): {words}. {advice}",
        kind=kind,
        retryable=retryable,
        retry_after=retry_after,
        status=status,
        may_be_history=may_be_history,
    )


def _may_be_history(kind: ErrorKind, status: int, report: _Report) -> bool:
    if kind is ErrorKind.UNAVAILABLE:
        return status in (200, 500) and bool(_SIZE_WORDS.search(report.message.lower()))
    if kind is ErrorKind.BAD_REQUEST:
        if status in (404, 405) or "model_not_found" in report.codes:
            return False
        return not report.fields or any(map(_HISTORY_FIELDS.match, report.fields))
    return kind is ErrorKind.CONTEXT_LENGTH


def _unwrap(body: Any) -> _Report:
    report = _Report()
    for _ in range(_MAX_LEVELS):
        if isinstance(body, list) and body:
            body = _read_invalid_fields(body, report) or body[0]
        elif isinstance(body, dict):
            body = _read_level(body, report)
        else:
            break
    if isinstance(body, str):
        report.message = f"{body}: {report.message}" if report.message else body
    report.message = report.message or " ".join(report.codes)
    return report


def _read_level(body: dict[str, Any], report: _Report) -> Any:
    """Add one level to the report, and return the level inside it."""
    details = body.get("details")
    for part in (body, body.get("innererror"), *(details if type(details) is list else [details])):
        if isinstance(part, dict):
            found = (part.get(name) for name in ("code", "error_code", "type", "status"))
            report.codes += [str(code).lower() for code in found if isinstance(code, str | int)]
            if isinstance(delay := part.get("retryDelay"), str):
                report.wait = _seconds(delay)
    if isinstance(param := body.get("param"), str) and param:
        report.fields.append(param)
    words = body.get("message") or body.get("msg")
    if isinstance(words, str):
        report.message, words = words, None
    # OpenRouter passes on the upstream's own body here, as text or as JSON.
    raw = body["metadata"].get("raw") if isinstance(body.get("metadata"), dict) else None
    upstream = parse(raw) if isinstance(raw, str) else raw
    return body.get("error") or body.get("detail") or upstream or words


def _read_invalid_fields(items: list[Any], report: _Report) -> str:
    """Describe the list of a 422, in which each item has the place of a field and its fault."""
    faults = []
    for item in items:
        if isinstance(item, dict) and isinstance(place := item.get("loc"), list):
            name = ".".join(map(str, place)).removeprefix("body.")
            report.fields.append(name)
            faults.append(f"{name}: {item.get('msg')}")
    return "; ".join(faults)


def _seconds(duration: str) -> float | None:
    """Read a wait such as `10s`, `1m30.5s` or `20 seconds`."""
    parts = _DURATION.findall(duration)
    return sum(float(count) * _SECONDS[unit] for count, unit in parts) if parts else None


def _kind(host: str, status: int, codes: list[str], message: str, has_hint: bool) -> ErrorKind:
    if status < 300:
        status = _implied_status(codes)
    if status == 402:
        # OpenRouter sends 402 with Retry-After for a limit that passes by itself.
        return ErrorKind.RATE_LIMIT if has_hint else ErrorKind.QUOTA
    if _NO_MONEY.search(message) or any(map(_SPEND_LIMIT.fullmatch, codes)):
        return ErrorKind.QUOTA
    # No wait helps a request that alone has more tokens than a minute allows.
    over = _OVER_THE_CAP.search(message)
    if over and (over[1] is None or 0 < int(over[1]) < int(over[2])):
        return ErrorKind.CONTEXT_LENGTH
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
