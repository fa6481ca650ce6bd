import itertools
import logging

import anyio
import httpx
import pytest
from fastapi import HTTPException

from runtime import Agent, Limits, ModelError
from runtime.server import Identity
from runtime.testing import ScriptedModel
from tests.server.kit import CHAT, COMPLETIONS, GATEWAY, asking, connection, read_until, serving

pytestmark = pytest.mark.anyio

STATUSES = {
    "auth": 502,
    "quota": 502,
    "bad_request": 502,
    "incomplete": 502,
    "context_length": 400,
    "content_filter": 400,
    "rate_limit": 429,
    "unavailable": 503,
    "timeout": 504,
}


async def test_a_providers_error_gets_our_status_and_never_its_own_words(caplog):
    caplog.set_level(logging.INFO, "runtime.server")
    names = map(str, itertools.count())  # A new endpoint each time, since a 429 pauses one.

    def fail(prompt):
        return ModelError("RAW", kind=prompt.messages[-1].text)

    async with serving(lambda key: Agent(ScriptedModel(fail, name=next(names)))) as server:
        for kind, status in STATUSES.items():
            for path, body in (
                (GATEWAY, {"query": kind, "session_id": "chat"}),
                (COMPLETIONS, asking(kind)),
                (COMPLETIONS, asking(kind, stream=True)),
            ):
                answer = await server.http.post(path, json=body)
                assert answer.status_code == status
                assert ("Retry-After" in answer.headers) == (status in (429, 503))
                assert answer.json()["error"].keys() == {"message", "type", "param", "code"}
                assert "RAW" not in answer.text
        for path in ("messages", "turns/1", "turns/1/events"):
            answer = await server.http.get(f"{CHAT}/{path}")
            assert "failed" in answer.text
            assert "RAW" not in answer.text
    assert not [
        each for each in caplog.records if each.name == "runtime.server" and "RAW" in each.message
    ]


async def test_an_agent_factorys_error_is_a_500_that_keeps_its_secret():
    def broken(key):
        raise KeyError("RAW")

    async with serving(broken) as server:
        for answer in (
            await server.http.post(GATEWAY, json={"query": "Hi"}),
            await server.http.post(COMPLETIONS, json=asking()),
        ):
            assert (answer.status_code, answer.json()["error"]["code"]) == (500, "internal_error")
            assert "RAW" not in answer.text


@pytest.mark.parametrize("identity", [lambda: Identity("", "ann"), lambda: "ann"])
async def test_a_bad_identity_is_the_servers_fault_and_is_logged(identity, caplog):
    async with serving(ScriptedModel(), identity=identity) as server:
        answer = await server.http.get("/api/v1/sessions")
    assert (answer.status_code, answer.json()["error"]["code"]) == (500, "internal_error")
    assert "BadIdentityError" in caplog.text


async def test_a_dependencys_structured_detail_comes_as_json():
    def identity():
        raise HTTPException(402, {"why": "pay"})

    async with serving(ScriptedModel(), identity=identity) as server:
        answer = await server.http.get("/api/v1/sessions")
    error = answer.json()["error"]
    assert (answer.status_code, error["code"]) == (402, "refused")
    assert error["message"] == '{"why": "pay"}'


async def test_a_wrong_last_event_id_is_named_as_the_header():
    async with serving(ScriptedModel()) as server:
        await server.http.post(f"{CHAT}/turns", json={"text": "Hi"})
        for wrong in ("junk", "2.1.end"):
            headers = {"Last-Event-ID": wrong}
            answer = await server.http.get(f"{CHAT}/turns/1/events", headers=headers)
            assert (answer.status_code, answer.json()["error"]["param"]) == (400, "Last-Event-ID")


async def test_a_full_runtime_and_a_busy_session_answer_429():
    model = ScriptedModel(lambda prompt: anyio.Event())
    limits = Limits(max_pending=2, tenant_share=1, shutdown_grace=0)
    async with serving(model, limits=limits) as server:
        answers = [
            await server.http.post(f"{CHAT}/turns", json={"text": "Hi", "on_busy": on_busy})
            for on_busy in ("queue", "reject", "queue", "queue")
        ]
    assert [each.status_code for each in answers] == [202, 429, 202, 429]
    assert all(int(each.headers["Retry-After"]) >= 1 for each in answers[1::2])


async def test_an_oversized_body_is_refused_before_it_is_whole():
    async with serving(ScriptedModel(), max_body_bytes=100) as server:
        async with connection(server, "POST", GATEWAY, headers={"Content-Length": 101}) as stream:
            assert " 413 " in await read_until(stream, "body_too_large")
        chunked = {"Transfer-Encoding": "chunked"}
        async with connection(server, "POST", GATEWAY, headers=chunked) as stream:
            await stream.send(b"65\r\n" + b" " * 101 + b"\r\n")
            assert " 413 " in await read_until(stream, "body_too_large")


async def test_a_bad_body_is_a_400_that_names_the_fault():
    cases = {
        b'{"query": "Hi", "user": "bob"}': "user",
        b'{"query": 1}': "query",
        b'{"query": " "}': "empty",
        b'{"query": "Hi", "\\ud800": 1}': "invalid_input",
        b"{": "JSON",
        b"[]": "JSON object",
        b"[" * 100_000: "error",
        b"\xff": "error",
    }
    async with serving(ScriptedModel()) as server:
        for body, word in cases.items():
            headers = {"Content-Type": "application/json"}
            answer = await server.http.post(GATEWAY, content=body, headers=headers)
            assert (answer.status_code, word in answer.text) == (400, True), answer.text


async def test_the_gateway_streams_bare_text_and_aborts_on_a_late_failure():
    model = ScriptedModel(["你好 there", ["Half", ModelError("RAW", kind="unavailable")]])
    async with serving(model) as server:
        assert (await server.http.post(GATEWAY, json={"query": "Hi"})).text == "你好 there"
        with pytest.raises(httpx.RemoteProtocolError):
            await server.http.post(GATEWAY, json={"query": "Again", "session_id": ""})
        assert len(await server.session("default_session").history()) == 4


async def test_a_disconnect_cancels_a_gateway_or_openai_turn_before_and_after_its_first_text():
    model = ScriptedModel(lambda prompt: [*prompt.messages[-1].text.split()[1:], anyio.Event()])
    async with serving(model) as server:
        calls = 0
        for text in ("Say", "Say SOMETHING"):
            for path, body in (
                (GATEWAY, {"query": text, "session_id": "chat"}),
                (COMPLETIONS, asking(text, stream=True)),
                (COMPLETIONS, asking(text, stream=False)),
            ):
                header = {"X-Conversation-Id": "chat"}
                async with connection(server, "POST", path, body, header) as stream:
                    await model.wait_for_calls(calls := calls + 1)
                    if text != "Say" and body.get("stream", True):
                        await read_until(stream, "SOMETHING")
                events = [event async for event in await server.session("chat").turn(1)]
                assert events[-1].status == "cancelled"
                await server.session("chat").delete()
