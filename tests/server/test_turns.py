import anyio
import pytest

from runtime import Agent, Limits
from runtime.server import streaming
from runtime.testing import ScriptedModel, Thought, ToolCall
from tests.server.kit import CHAT, connection, parse_events, read_until, serving, text_of

pytestmark = pytest.mark.anyio

EVENTS = f"{CHAT}/turns/1/events"
ALL = ["system", "tools", "reasoning"]


def look_up(name: str) -> str:
    return "SECRET result"


def with_a_tool():
    call = ToolCall("c1", "look_up", '{"name": "SECRET"}')
    model = ScriptedModel([[Thought("SECRET thought"), "One moment. ", call], "Found it."])
    return Agent(model, tools=[look_up], system="SECRET prompt")


async def test_a_stream_dropped_and_resumed_at_every_event_gives_the_stored_reply(storage):
    pieces = ["你好", "\n\n", "data: x\r", " 😀\u2028", "end"]
    gates = [anyio.Event() for _ in pieces]
    step = [part for pair in zip(gates, pieces, strict=True) for part in pair]
    async with serving(ScriptedModel([step]), storage=storage) as server:
        started = await server.http.post(f"{CHAT}/turns", json={"text": "Hi"})
        assert (started.status_code, started.json()["number"]) == (202, 1)
        seen = []
        while not seen or seen[-1].name != "end":
            after = {"Last-Event-ID": seen[-1].id} if seen else {}
            async with connection(server, "GET", EVENTS, headers=after) as stream:
                if gates:
                    gates.pop(0).set()
                seen.append(parse_events(await read_until(stream, "}\n\n"))[0])
        stored = (await server.session("chat").history())[-1].text
        assert text_of(seen) == stored == "".join(pieces) == seen[-1].data["reply"]["text"]

        for index, event in enumerate(seen[:-1], 1):
            rest = await server.http.get(EVENTS, headers={"Last-Event-ID": event.id})
            assert text_of(seen[:index] + parse_events(rest.text)) == stored
        past_the_end = await server.http.get(EVENTS, headers={"Last-Event-ID": seen[-1].id})
        assert past_the_end.status_code == 204
        for wrong in ("nonsense", "2.1.end"):
            assert (await server.http.get(EVENTS, headers={"Last-Event-ID": wrong})).is_client_error


@pytest.mark.parametrize("reveal", [[], ALL])
async def test_the_prompt_tools_and_reasoning_are_shown_only_if_revealed(reveal):
    async with serving(with_a_tool(), reveal=reveal) as server:
        await server.http.post(f"{CHAT}/turns", json={"text": "Hi"})
        events = await server.http.get(EVENTS)
        history = await server.http.get(f"{CHAT}/messages")
        preview = await server.http.post(f"{CHAT}/preview", json={"text": "And?"})
    names = [*dict.fromkeys(event.name for event in parse_events(events.text))]
    assert names == ["reasoning"] * bool(reveal) + ["text", "tool_call", "tool_result", "end"]
    counts = [each.text.count("SECRET") for each in (events, history, preview)]
    assert counts == ([3, 3, 4] if reveal else [0, 0, 0])


async def test_an_idle_stream_gets_keep_alives_and_a_cancel_ends_it(monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE", 0.01)
    async with serving(ScriptedModel([["So far", anyio.Event()]])) as server:
        await server.http.post(f"{CHAT}/turns", json={"text": "Hi"})
        async with connection(server, "GET", EVENTS) as stream:
            await read_until(stream, ": ping")
            assert (await server.http.get(f"{CHAT}/turns/1")).json()["status"] == "running"
            cancelled = (await server.http.post(f"{CHAT}/turns/1/cancel")).json()
            assert (cancelled["status"], cancelled["error"]["code"]) == ("cancelled", "cancelled")
            await read_until(stream, '"status":"cancelled"')


async def test_a_reader_that_takes_nothing_holds_no_slot():
    model = ScriptedModel([[go := anyio.Event(), *["字" * 10_000] * 130], "Next."])
    async with serving(model, limits=Limits(max_concurrency=1)) as server:
        await server.http.post(f"{CHAT}/turns", json={"text": "Hi"})
        async with connection(server, "GET", EVENTS) as stream:
            await read_until(stream, "200")
            go.set()
            assert (await server.session("other").send("Hi")).text == "Next."


async def test_an_idempotency_key_runs_a_turn_once():
    model = ScriptedModel()
    async with serving(model) as server:
        answers = [
            await server.http.post(
                f"{CHAT}/turns", json={"text": text}, headers={"Idempotency-Key": "r1"}
            )
            for text in ("Hi", "Hi", "Other")
        ]
        await server.http.get(EVENTS)
    assert [each.json().get("number") for each in answers] == [1, 1, None]
    assert (answers[2].status_code, len(model.prompts)) == (409, 1)
