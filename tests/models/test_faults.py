import gzip
import json
import time
import traceback
from email.utils import formatdate
from itertools import repeat

import pytest

from runtime.errors import ModelError
from runtime.models import OpenAIChat
from tests.models.peers import MODEL, Canned, ask, delta, event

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


_OVERFLOW = json.dumps({"error": {"message": "Only 900 fit.", "code": "context_length_exceeded"}})
_TPM = "Rate limit reached on tokens per min (TPM): Limit 900, {}. Please try again in 1m2.5s."


def invalid(*place):
    return {"detail": [{"loc": ["body", *place], "msg": "Not permitted", "type": "extra"}]}


@pytest.mark.parametrize(
    ("status", "error", "kind", "may_be_history", "words"),
    [
        (400, {"message": "Failed", "metadata": {"raw": _OVERFLOW}}, "context_length", True, "900"),
        (502, {"message": "Failed", "metadata": {"raw": "Asleep"}}, "unavailable", False, "Asleep"),
        (422, invalid("seed"), "bad_request", False, "seed: Not permitted"),
        (422, {"message": invalid("messages", 3)}, "bad_request", True, "messages.3: Not"),
        (400, {"message": "No", "param": "temperature"}, "bad_request", False, "No"),
        (400, {"message": "No", "param": "messages[2].role"}, "bad_request", True, "No"),
        (400, {"message": "Das passt nicht."}, "bad_request", True, "passt"),
        (404, {"message": "No such model"}, "bad_request", False, "No such"),
        (429, {"code": "project_spend_limit_exceeded"}, "quota", False, "balance"),
        (429, {"code": "contract_spend_limit_reached"}, "quota", False, "balance"),
        (413, {"message": "Request too large for m"}, "context_length", True, "too large"),
        (413, {"message": "Zu viel."}, "bad_request", True, "smaller attachments"),
        (429, {"message": _TPM.format("Requested 1200")}, "context_length", True, "1200"),
        (429, {"message": _TPM.format("Used 800, Requested 200")}, "rate_limit", False, "800"),
        (400, {"code": "tool_use_failed"}, "incomplete", False, "tool_use_failed"),
        (500, {"message": "input is too large to process"}, "context_length", True, "large"),
        (500, {"message": "image input is not supported"}, "bad_request", True, "image"),
        (500, {"message": "Cannot keep 9000 tokens"}, "unavailable", True, "9000"),
        (500, {"message": "context deadline exceeded"}, "unavailable", False, "deadline"),
        (200, "Unexpected endpoint or method.", "bad_request", False, "base_url"),
    ],
)
async def test_an_error_is_read_as_its_provider_means_it(
    status, error, kind, may_be_history, words
):
    found = await failure(status, {"error": error})
    assert (found.kind, found.may_be_history) == (kind, may_be_history)
    assert words in str(found)


@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        ({"details": [{"@type": "QuotaFailure"}, {"retryDelay": "10s"}]}, 10),
        ({"message": _TPM.format("Used 800, Requested 200")}, 62.5),
        ({"message": "Please try again in 250ms."}, 0.25),
        ({"message": "Please retry after 6 seconds."}, 6),
        ({"message": "Try again in a while."}, None),
    ],
)
async def test_a_wait_is_read_from_the_body_unless_a_header_gives_one(error, seconds):
    assert (await failure(429, [{"error": error}])).retry_after == seconds
    assert (await failure(429, [{"error": error}], {"retry-after": "3"})).retry_after == 3


@pytest.mark.parametrize("status", [200, 404])
async def test_a_web_page_points_at_the_base_url(status):
    found = await failure(status, b"<!DOCTYPE html><html><title>Gateway</title></html>")
    assert not found.retryable
    assert "a web page. Check base_url" in str(found)


async def test_an_answer_in_gzip_is_read_in_any_pieces():
    packed = {"content-encoding": "gzip"}
    text = "word " * 30_000
    body = gzip.compress(delta("stop", content=text))
    for pieces in ([body], [body[at : at + 7] for at in range(0, len(body), 7)]):
        assert (await ask(Canned(pieces, 200, packed), MODEL)).message.text == text
    assert "No luck" in str(await failure(400, gzip.compress(b'{"error": "No luck"}'), packed))
    assert "damaged" in str(await failure(200, b"plain", packed))


async def test_each_member_of_a_gzip_answer_is_read_and_nothing_piles_up_after_one():
    packed = {"content-encoding": "gzip"}
    first, last = gzip.compress(delta(content="One, ")), gzip.compress(delta("stop", content="two"))
    for pieces in ([first, last], [first + last], [first + last[:1], last[1:]]):
        assert (await ask(Canned(pieces, 200, packed), MODEL)).message.text == "One, two"
    with pytest.raises(ModelError, match="damaged"):
        await ask(Canned([first, *[b"junk"] * 1000], 200, packed), MODEL)
