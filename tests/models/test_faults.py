import json
import time
import traceback
from email.utils import formatdate
from itertools import repeat

import pytest

from runtime.errors import ModelError
from runtime.models import OpenAIChat
from tests.models.peers import MODEL, Canned, ask, event

pytestmark = pytest.mark.anyio
KEY = "sk-se/cr+et-0123456789"


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def failure(status, body, headers=None, model=MODEL):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    with pytest.raises(ModelError) as caught:
        await ask(Canned([body], status, headers), model)
    return caught.value


@pytest.mark.parametrize(
    ("status", "error", "kind", "retryable"),
    [
        (408, {}, "timeout", True),
        (409, {}, "unavailable", True),
        (529, {}, "unavailable", True),
        (404, {}, "bad_request", False),
        (307, {}, "unavailable", False),
        (402, {}, "quota", False),
        (400, {"code": "context_length_exceeded"}, "context_length", False),
        (400, {"message": "This model's maximum context length is 8"}, "context_length", False),
        (400, {"message": "Range of input length should be [1, 9]"}, "context_length", False),
        (400, {"code": "content_filter"}, "content_filter", False),
        (403, {"message": "x requires moderation"}, "content_filter", False),
        (400, {"code": "Arrearage"}, "quota", False),
        (429, {"code": "insufficient_quota", "message": "Allocated quota"}, "rate_limit", True),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}, "quota", False),
        (429, {"code": 429, "message": "You exceeded your current quota"}, "rate_limit", True),
        (400, {"message": "API key not valid."}, "auth", False),
        (400, {"code": 1301}, "content_filter", False),
        (429, {"code": "1312"}, "unavailable", True),
        *[(429, {"code": code}, "rate_limit", True) for code in (1302, "1303", 1305)],
        *[(429, {"code": code}, "quota", False) for code in (1304, "1308", 1309, 1310, 1311)],
        (200, {"code": 429}, "rate_limit", True),
        (200, {"type": "invalid_request_error"}, "bad_request", False),
    ],
)
async def test_a_fault_has_its_kind_in_any_wrapping(status, error, kind, retryable):
    for body in ({"error": error}, error, [{"error": error}]):
        found = await failure(status, body)
        assert (found.kind, found.retryable, found.status) == (kind, retryable, status)


async def test_dashscope_s_insufficient_quota_passes():
    model = OpenAIChat("m", base_url="https://dashscope.aliyuncs.com/compatible-mode/v1")
    assert (await failure(429, {"code": "insufficient_quota"}, model=model)).retryable


@pytest.mark.parametrize(
    ("status", "headers", "retryable", "wait"),
    [
        (429, {"retry-after-ms": "250", "retry-after": "9"}, True, 0.25),
        (429, {"retry-after-ms": "nan", "retry-after": "9"}, True, 9),
        (429, {"retry-after": "soon"}, True, None),
        (429, {"retry-after": "Mon, 01 Jan 2001 00:00:00 GMT"}, True, 0),
        (402, {"retry-after": "3"}, True, 3),
        (500, {"x-should-retry": "false"}, False, None),
        (400, {"x-should-retry": "true"}, True, None),
    ],
)
async def test_headers_say_whether_and_when_to_retry(status, headers, retryable, wait):
    error = await failure(status, b"", headers)
    assert (error.retryable, error.retry_after) == (retryable, wait)


async def test_a_date_becomes_seconds_from_now(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    assert (await failure(503, b"", {"retry-after": formatdate(1030)})).retry_after == 30


async def test_an_endless_error_body_gives_a_short_error():
    with pytest.raises(ModelError) as caught:
        await ask(Canned(repeat(b"\x1b\xff" * 999), 500))
    assert len(str(caught.value)) < 1000
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": KEY + "\n"},
        {"extra_headers": {"api-key": KEY}},
        {"extra_headers": {"Authorization": f"Token {KEY}"}},
        {"base_url": "http://me:sk-se%2Fcr%2Bet-0123456789@127.0.0.1/v1"},
        {"base_url": f"http://127.0.0.1/v1?key={KEY}"},
    ],
)
@pytest.mark.parametrize(
    ("status", "body"),
    [
        (401, {"error": {"message": f"Wrong key {KEY}."}}),
        (401, b"Wrong key sk-se\\/cr+et-0123456789 or sk-se%2Fcr%2Bet-0123456789"),
        (502, b"x" * 590 + KEY.encode()),
        (200, event({"error": KEY})),
        (200, f"data: {KEY}\n\n".encode()),
    ],
)
async def test_an_echoed_key_is_in_no_error(options, status, body):
    model = OpenAIChat("m", **{"base_url": "http://127.0.0.1/v1", **options})
    error = await failure(status, body, model=model)
    assert "***" in str(error)
    assert error.__context__ is None
    assert "sk-se" not in "".join(traceback.format_exception(error)) + repr([model, model.endpoint])


async def test_a_placeholder_key_leaves_errors_legible():
    model = OpenAIChat("m", base_url="http://127.0.0.1/v1", api_key="x")
    assert "max exceeded" in str(await failure(400, b"max exceeded", model=model))
