"""Live events and wake-ups, through a real Redis."""

import signal
from contextlib import asynccontextmanager

import anyio
import pytest

from runtime import Agent, InvalidInputError, Limits, TurnCancelledError, open_runtime
from runtime.testing import ScriptedModel, Thought
from runtime.testing.conformance import StorageConformance
from runtime.values.events import ReasoningEvent, TextEvent
from tests.databases import running
from tests.kit import call, session, texts

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def redis(server_of):
    return server_of("redis").new_database()


@pytest.fixture
def own_redis(server_of):
    server_of("redis")  # Skips if it is not installed.
    with running("redis") as server:
        yield server


@pytest.fixture
def no_backstop(monkeypatch):
    for module in ("relay", "follower"):
        monkeypatch.setattr(f"runtime.sessions.{module}.BACKSTOP", 3600)
    # A busy machine must not look like a slow Redis.
    monkeypatch.setattr("runtime.storage.redis.sidecar.PATIENCE", 10)


@asynccontextmanager
async def pair(agent, storage, redis):
    options = {"storage": storage, "redis": redis, "limits": Limits(shutdown_grace=0)}
    async with open_runtime(agent, **options) as one, open_runtime(agent, **options) as two:
        with anyio.fail_after(30):
            yield one, two


async def read(pieces, wanted):
    text = ""
    while len(text) < len(wanted):
        text += await anext(pieces)
    assert text == wanted


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await anyio.sleep(0.02)


def keys(server, url, pattern):
    number = url.rpartition("/")[2]
    script = f"redis.call('SELECT', {number}) local all = '' "
    script += f"for _, key in ipairs(redis.call('KEYS', '{pattern}')) do "
    script += "all = all .. redis.call('GET', key) end return all"
    return server.execute(f'EVAL "{script}" 0')


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname != "INFO"]


@pytest.mark.parametrize("as_storage", [False, True])
async def test_another_process_hears_a_reply_before_it_is_stored(
    sqlite, redis, as_storage, no_backstop
):
    more, last = anyio.Event(), anyio.Event()
    agent = Agent(ScriptedModel([["One ", more, "订\0😀 ", last, "three"]]))
    async with pair(agent, *((redis, None) if as_storage else (sqlite, redis))) as (one, two):
        await session(one).start("Hi")
        early = (await session(two).turn(1)).text()
        await read(early, "One ")
        more.set()
        await read(early, "订\0😀 ")
        late = (await session(two).turn(1)).text()
        await read(late, "One 订\0😀 ")
        last.set()
        assert [piece async for piece in early] == [piece async for piece in late] == ["three"]


async def test_live_events_have_the_owners_positions_across_tool_calls(sqlite, redis, no_backstop):
    def look() -> str:
        """Look."""
        return "seen"

    first, second = anyio.Event(), anyio.Event()
    script = [[Thought("hm"), "a", first, call("look")], ["b", Thought("so"), second, "c"]]
    async with pair(Agent(ScriptedModel(script), tools=[look]), sqlite, redis) as (one, two):
        own = await session(one).start("Hi")
        heard = []
        async for event in await session(two).turn(1):
            heard.append(event)
            if isinstance(event, TextEvent) and event.text == "a":
                first.set()
            if isinstance(event, ReasoningEvent) and event.text == "so":
                second.set()
        assert heard == [event async for event in own]


async def test_queued_turns_and_cancellations_need_no_poll(sqlite, redis, no_backstop):
    model = ScriptedModel([["So far", anyio.Event()], "Next"])
    async with pair(Agent(model), sqlite, redis) as (one, two):
        await session(one).start("First")
        queued = await session(two).start("Second")
        other = await session(two).turn(1)
        await read(other.text(), "So far")
        await other.cancel()
        assert (await queued.result()).text == "Next"
        with pytest.raises(TurnCancelledError):
            await other.result()


@pytest.mark.parametrize("fault", ["flush", "kill", "hang"])
async def test_a_fault_in_mid_stream_loses_and_doubles_nothing(sqlite, own_redis, fault):
    more, last = anyio.Event(), anyio.Event()
    model = ScriptedModel([["One ", more, "two ", last, "three"], "Aside"])
    async with pair(Agent(model), sqlite, own_redis.new_database()) as (one, two):
        await session(one).start("Hi")
        pieces = (await session(two).turn(1)).text()
        await read(pieces, "One ")
        if fault == "kill":
            own_redis.stop()
        elif fault == "hang":
            own_redis._process.send_signal(signal.SIGSTOP)
        else:
            own_redis.execute("FLUSHALL\r\nSCRIPT FLUSH")
        more.set()
        assert (await session(two, "other").send("Hi")).text == "Aside"
        if fault == "kill":
            await anyio.to_thread.run_sync(own_redis.start)
        own_redis._process.send_signal(signal.SIGCONT)
        await read(pieces, "two ")
        own_redis.stop() if fault == "kill" else own_redis.execute("FLUSHALL")
        last.set()
        assert [piece async for piece in pieces] == ["three"]
        assert texts(await session(two).history()) == ["Hi", "One two three"]


@pytest.mark.parametrize("fault", ["kill", "hang"])
async def test_a_runtime_works_without_its_redis_and_warns_once(
    sqlite, own_redis, fault, caplog, monkeypatch
):
    monkeypatch.setattr("runtime.storage.redis.sidecar._TIMEOUT", 0.05)
    monkeypatch.setattr("runtime.storage.redis.sidecar.RETRY_INTERVAL", 0)
    url = own_redis.new_database().replace("//", "//:hunter2@")
    own_redis.stop() if fault == "kill" else own_redis._process.send_signal(signal.SIGSTOP)
    async with pair(Agent(ScriptedModel()), sqlite, url) as (one, two):
        for rt in (one, two, one):
            await session(rt).send("Hi")
        assert len(await session(two).history()) == 6
        await until(lambda: len(warnings(caplog)) >= 2)
    assert len(warnings(caplog)) == 2
    assert "hunter2" not in caplog.text


async def test_a_retry_by_a_process_without_redis_reaches_the_others(sqlite, redis):
    model = ScriptedModel([ValueError("no"), "a1", "a2"])
    async with pair(Agent(model), sqlite, redis) as (one, two):
        with pytest.raises(ValueError, match="no"):
            await session(one).send("q1", request_id="r")
        async with open_runtime(Agent(model), storage=sqlite) as unshared:
            await session(unshared).send("q1", request_id="r")
        await session(two).send("q2")
    assert texts(model.prompts[-1]) == ["q1", "a1", "q2"]


@pytest.mark.parametrize("url", ["", 5, "http://h", "redis://:pw@h/x", "redis://:pw@h:port"])
def test_a_bad_url_is_refused_at_once(url):
    with pytest.raises(InvalidInputError) as caught:
        open_runtime(Agent(ScriptedModel()), storage="memory://", redis=url)
    assert "pw" not in str(caught.value)


class TestConformance(StorageConformance):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture(params=["sqlite", "postgresql"])
    def storage_url(self, request, sqlite, redis, server_of, monkeypatch):
        def with_redis(agent, **options):
            return open_runtime(agent, redis=redis, **options)

        monkeypatch.setattr("runtime.testing.conformance.open_runtime", with_redis)
        return sqlite if request.param == "sqlite" else server_of(request.param).new_database()
