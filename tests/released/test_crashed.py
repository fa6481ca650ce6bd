"""What a released process left when it died opens whole. `write_crashed.py` wrote it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest

from runtime import Actor, ClosedError, ModelError, Reply, Usage, open_runtime
from tests.kit import session, statuses, texts
from tests.released import dumps, shop

CRASHED = Path(__file__).with_name("v1") / "crashed"
TWO_CALLS = shop.USAGE_OF_A_CALL + shop.USAGE_OF_A_CALL


@pytest.fixture
def anyio_backend():
    return "asyncio"


def restored(url):
    dumps.load(url, (CRASHED / dumps.FILES[dumps.kind_of(url)]).read_text("utf-8"))
    return url


@pytest.fixture
def crashed(database):
    return restored(database)


@pytest.fixture
def imported(database):
    command = ["import", CRASHED / "export.jsonl", "--storage", database]
    subprocess.run([sys.executable, "-m", "runtime", *command], check=True)
    return database


async def positions(turn):
    return [str(event.position) async for event in turn.events()]


async def check_a_tool_round(rt, model):
    chat = session(rt, "tools")
    question, calls, found, refused, _ = history = await chat.history()
    assert texts(history) == [*shop.tool_round("Order 42"), "Re: Order 42"]
    assert (question.metadata, calls.reasoning) == ({"from": "app"}, "Hm")
    assert [(each.id, each.name, each.arguments) for each in calls.tool_calls] == [
        ("c42", "find_order", '{"number": 42}'),
        ("c7", "find_order", '{"number": 7}'),
    ]
    assert (found.tool_call_id, found.is_error) == ("c42", False)
    assert (refused.tool_call_id, refused.is_error) == ("c7", True)
    titles = {each.conversation: each.title for each in await rt.scope("acme", "u1").sessions()}
    assert titles["tools"] == "订单 😀"
    repeat = await chat.send("Order 42", request_id="r1")
    assert (repeat, model.prompts) == (Reply("Re: Order 42", "stop", TWO_CALLS, 1), [])

    await chat.send("Thanks")
    replies = [each for each in model.prompts[-1].messages if each.role == "assistant"]
    assert [each.opaque for each in replies] == [shop.OPAQUE] * 2


async def check_a_second_attempt(rt):
    chat = session(rt, "retried")
    assert texts(await chat.history()) == ["Fail timeout", "Re: Fail timeout"]
    assert await positions(await chat.turn(1)) == ["1.2.2.16.0", "1.2.end"]


async def check_failures(rt):
    for number, kind in enumerate(shop.ERROR_KINDS, 1):
        with pytest.raises(ModelError, match="Down") as caught:
            await (await session(rt, "failed").turn(number)).result()
        is_transient = kind in ("rate_limit", "unavailable", "timeout", "incomplete")
        assert (caught.value.kind, caught.value.retryable) == (kind, is_transient)


async def check_an_interrupted_turn(rt, model):
    chat = session(rt, "interrupted")
    assert texts(await chat.history()) == shop.tool_round("Hold on")
    assert await statuses(chat) == ["interrupted"]
    model.gates["Hold on"].set()
    calls_before = len(model.prompts)
    reply = await chat.send("Hold on", request_id="r1")
    assert (reply.turn, reply.text) == (1, "One two")
    # It goes on after the stored round, whose tools do not run again.
    assert [texts(each) for each in model.prompts[calls_before:]] == [shop.tool_round("Hold on")]


async def check_ended_turns(rt, model):
    # A call that was cut short reported no usage.
    assert await rt.usage("acme") == sum([shop.USAGE_OF_A_CALL] * 11, Usage())
    await check_a_tool_round(rt, model)
    await check_a_second_attempt(rt)
    await check_failures(rt)
    await check_an_interrupted_turn(rt, model)


async def check_sessions_go_on_after_their_open_turns(rt, model):
    chat, stuck = session(rt, "open"), session(rt, "in a tool")
    for each, number in ((chat, 1), (chat, 2), (stuck, 1)):
        with pytest.raises(ClosedError):
            await (await each.turn(number)).result()
    assert await statuses(chat) + await statuses(stuck) == ["interrupted"] * 3
    assert texts(await chat.history()) == [*shop.tool_round("Hold on"), "Next"]
    assert (await chat.send("Next", request_id="r2")).turn == 2

    assert (await stuck.send("Well?")).turn == 2
    _, call, result, _no_reply, _ = model.prompts[-1].messages
    assert (call.tool_calls[0].id, result.tool_call_id, result.is_error) == ("c1", "c1", True)


@pytest.mark.anyio
@pytest.mark.parametrize("database", [*dumps.FILES, "mysql9"], indirect=True)
async def test_ended_turns_keep_their_parts_attempts_failures_and_usage(crashed):
    model = shop.Model()
    async with open_runtime(shop.agent(model), storage=crashed) as rt:
        await check_ended_turns(rt, model)


@pytest.mark.anyio
async def test_an_export_imports_whole_with_its_open_turns_interrupted(imported):
    model = shop.Model()
    async with open_runtime(shop.agent(model), storage=imported) as rt:
        await check_ended_turns(rt, model)
        await check_sessions_go_on_after_their_open_turns(rt, model)


@pytest.mark.anyio
async def test_stored_vectors_are_searched_and_not_made_again(crashed):
    model, embeddings = shop.Model(), shop.Embeddings()
    recalling = shop.recalling_agent(model, embeddings)
    async with open_runtime(shop.agent(model), storage=crashed) as rt:
        chat = session(rt, "embedded")
        await chat.wait_until_indexed(agent=recalling)
        preview = await chat.preview("Which kitten?", agent=recalling)
    assert embeddings.texts == ["Which kitten?"]
    assert "My cat is Tom" in [each.text for each in preview.verdicts if each.reason == "similar"]


async def outlive_the_dead_process(url):
    ticks, both = [], anyio.Event()

    class Reporter(Actor):
        async def receive(self, message):
            ticks.append(message)
            if len(ticks) == 2:
                both.set()

    model = shop.Model()
    async with open_runtime(shop.agent(model), storage=url) as rt:
        assert await statuses(session(rt, "open")) == ["running", "queued"]
        reporter = await rt.actors.spawn(Reporter)
        for name in ("held", "free"):
            # Only a stored tick can make these due: a new name has missed nothing.
            reporter.cron("0 0 1 1 *", name, name=name, durable=True)
        with anyio.fail_after(90):
            await check_sessions_go_on_after_their_open_turns(rt, model)
            await both.wait()
    assert ticks == ["free", "held"]


@pytest.mark.slow
def test_the_dead_process_loses_its_open_turns_and_its_lease(sqlite, server_of):
    # Each storage waits ten seconds for the missing heartbeat, so they wait side by side.
    urls = [sqlite, *(server_of(kind).new_database() for kind in dumps.FILES if kind != "sqlite")]
    with ThreadPoolExecutor(len(urls)) as threads:
        runs = {
            url: threads.submit(anyio.run, outlive_the_dead_process, restored(url)) for url in urls
        }
    for url, run in runs.items():
        if error := run.exception():
            error.add_note(f"The storage was {dumps.kind_of(url)}.")
            raise error
