"""Turns that outlive their server, over HTTP."""

import signal
from contextlib import contextmanager

import anyio
import httpx
import pytest

from runtime import Agent, ClosedError, Limits, Resume
from runtime.server.signals import on_stop_signal
from runtime.storage.writes import End
from runtime.testing import ScriptedModel
from tests.kit import FlakyStorage, once, session, statuses
from tests.server.kit import (
    CHAT,
    COMPLETIONS,
    GATEWAY,
    asking,
    connection,
    make_app,
    parse_events,
    read_until,
    serve_command,
    serving,
    text_of,
)
from tests.server.test_decisions import STORED, Outcomes, operated
from tests.server.test_metrics import scrape
from tests.server.test_serve import EVENTS, held_provider
from tests.server.test_serve import read_until as read_chunks_until

pytestmark = pytest.mark.anyio


@contextmanager
def handling_sigterm():
    """Stand in for a server's handler, and give the signals that reach it."""
    heard = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: heard.append(number))
    try:
        yield heard
    finally:
        signal.signal(signal.SIGTERM, previous)


async def test_the_signal_is_heard_on_the_loop_and_still_reaches_the_server():
    called = anyio.Event()
    with handling_sigterm() as heard:
        handler = signal.getsignal(signal.SIGTERM)
        with on_stop_signal(called.set):
            signal.raise_signal(signal.SIGTERM)
            await called.wait()
        assert (heard, signal.getsignal(signal.SIGTERM)) == ([signal.SIGTERM], handler)


async def test_sigterm_begins_the_hand_over_while_the_lifespan_is_still_open():
    _, chat = make_app(ScriptedModel(delay=3600), resume=True, limits=Limits(shutdown_grace=0))
    with handling_sigterm():
        async with chat.lifespan():
            await session(chat.runtime).start("One")
            queued = await session(chat.runtime).start("Two")
            signal.raise_signal(signal.SIGTERM)
            with anyio.fail_after(10), pytest.raises(ClosedError, match="still open"):
                await queued.result()


async def test_a_hand_over_is_no_failure_and_the_next_server_observes_the_reply(sqlite):
    before, after, announced = Outcomes(), Outcomes(), []
    stuck = ScriptedModel([["Half", anyio.Event()]])
    options = {"storage": sqlite, "limits": Limits(shutdown_grace=0)}
    async with operated(Agent(stuck), [before], resume=True, **options) as server:
        for text in ("One", "Two"):
            await server.http.post(f"{CHAT}/turns", json={"text": text})
        async with connection(server, "GET", f"{CHAT}/turns/2/events") as stream:
            await read_until(stream, "HTTP/1.1 200")
            server.chat.begin_shutdown()
            assert "event: end" not in await read_until(stream, "0\r\n\r\n")
        assert await scrape(server.http, "turns_handed_over_total") == {(): 1}
        assert (await server.http.get("/ready")).status_code == 503
    assert [(each.status, each.error) for each in before.seen] == [("queued", None)] * 2

    resume = Resume(on_resume=lambda key, turn: announced.append(turn.number))
    async with operated(Agent(ScriptedModel()), [after], resume=resume, **options) as server:
        assert await after.statuses(2) == ["completed"] * 2
        assert await scrape(server.http, "turns_adopted_total") == {(): 2}
    assert announced == [1, 2]


@pytest.mark.parametrize(("resume", "status"), [(True, "queued"), (False, "cancelled")])
async def test_a_request_that_is_dropped_during_a_shutdown_leaves_a_resumable_turn(resume, status):
    outcomes, stuck = Outcomes(), ScriptedModel([["Half", anyio.Event()]])
    options = {"observers": [outcomes], "limits": Limits(shutdown_grace=0)}
    async with (
        serving(stuck, resume=resume, **options) as server,
        connection(server, "POST", COMPLETIONS, asking(stream=True), STORED) as stream,
    ):
        await read_until(stream, "Half")
        server.chat.begin_shutdown()
    # The server ends its requests before its runtime, so the drop has had its effect.
    assert [each.status for each in outcomes.seen] == [status]


async def test_a_client_with_no_key_is_told_not_to_repeat_a_turn_that_was_handed_over():
    stuck = ScriptedModel([["Half", anyio.Event()]])
    async with serving(stuck, resume=True, limits=Limits(shutdown_grace=0)) as server:
        await server.session("chat").start("First")
        async with connection(server, "POST", COMPLETIONS, asking(), STORED) as stream:
            while len(await statuses(server.session("chat"))) < 2:
                await anyio.lowlevel.checkpoint()
            server.chat.begin_shutdown()
            told = await read_until(stream, "closed")
        assert await statuses(server.session("chat")) == ["running", "queued"]
    assert all(part in told for part in (" 503 ", "x-should-retry: false", "x-turn-number: 2"))


@pytest.mark.parametrize("route", ["whole", "stream", "gateway", "events"])
async def test_a_reply_that_is_written_again_never_comes_doubled(route):
    storage = FlakyStorage()
    storage.fail = once(End)
    async with serving(ScriptedModel(["Lost.", "Kept."]), storage=storage, resume=True) as server:
        http = server.http
        if route == "whole":
            answer = await http.post(COMPLETIONS, json=asking(), headers=STORED)
            assert answer.json()["choices"][0]["message"]["content"] == "Kept."
        elif route == "stream":
            text = (await http.post(COMPLETIONS, json=asking(stream=True), headers=STORED)).text
            assert [part in text for part in ("restarted", "Kept", "[DONE]")] == [
                True,
                False,
                False,
            ]
        elif route == "gateway":
            with pytest.raises(httpx.RemoteProtocolError):
                await http.post(GATEWAY, json={"query": "Hi", "session_id": "chat"})
        else:
            await http.post(f"{CHAT}/turns", json={"text": "Hi"})
            seen = parse_events((await http.get(EVENTS)).text)
            assert text_of(seen[[each.name for each in seen].index("restart") :]) == "Kept."
        assert (await (await server.session("chat").turn(1)).result()).text == "Kept."


@pytest.mark.slow
def test_without_resume_a_retry_carries_on_a_turn_whose_server_was_killed(tmp_path):
    request = {"json": {"text": "Hi"}, "headers": {"Idempotency-Key": "r1"}}
    with (
        held_provider() as (options, go_on),
        serve_command(tmp_path, *options, "--max-silence", "2") as dying,
        serve_command(tmp_path, *options, "--max-silence", "2") as other,
    ):
        dying.http.post(f"{CHAT}/turns", **request)
        with dying.http.stream("GET", EVENTS) as stream:
            read_chunks_until(stream.iter_text(), " two")
        dying.process.kill()
        dying.process.wait()
        go_on()
        assert other.http.post(f"{CHAT}/turns", **request).json()["number"] == 1
        end = parse_events(other.http.get(EVENTS).text)[-1].data
    assert (end["attempt"], end["reply"]["text"]) == (2, "One two three")


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["1", "2"])
def test_serve_hands_a_queued_turn_over_at_sigterm_and_a_running_one_finishes(tmp_path, workers):
    with held_provider() as (options, go_on):
        options = *options, "--resume", "--grace", "60"
        with serve_command(tmp_path, *options, "--workers", workers) as server:
            for _ in "12":
                server.http.post(f"{CHAT}/turns", json={"text": "Hi"})
            with server.http.stream("GET", f"{CHAT}/turns/2/events") as stream:
                server.process.terminate()
                assert parse_events(stream.read().decode()) == []
            assert server.process.poll() is None
            go_on()
            assert server.process.wait(15) == 0
        assert "Traceback" not in server.log.read_text()
        with serve_command(tmp_path, *options) as server:
            for number in (1, 2):
                seen = parse_events(server.http.get(f"{CHAT}/turns/{number}/events").text)
                assert (text_of(seen), seen[-1].data["status"]) == ("One two three", "completed")
