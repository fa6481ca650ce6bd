"""Past its quota a tenant or a user is refused, and nobody else is."""

from datetime import UTC, datetime

import anyio
import pytest

from runtime import (
    Agent,
    Handler,
    InvalidInputError,
    Limits,
    LlmCall,
    OverloadedError,
    Quota,
    QuotaExceededError,
    QuotaStatus,
    Recall,
    RollingSummary,
    StorageError,
    TenantLimit,
    Usage,
    llm_task,
    open_runtime,
)
from runtime.jobs import indexer, queue, summarizer
from runtime.metering import quotas
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.kit import Connection, call, dialogue, session, statuses, texts
from tests.metering.test_calls import Embedder

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("set_clock")]
QUESTION = [{"role": "user", "content": "q"}]
NINE = "1 2 3 4 5 6 7 8 9"  # With a question of one word, a call costs 10 tokens.


def capped(agent=None, storage="memory://", *, tenant=None, user=None, per="day", **limits):
    quota, user_quota = (None if n is None else Quota(tokens=n, per=per) for n in (tenant, user))
    limits = Limits(tenants={"acme": TenantLimit(quota=quota, user_quota=user_quota)}, **limits)
    return open_runtime(agent or Agent(ScriptedModel(NINE)), storage=storage, limits=limits)


async def test_a_tenant_past_its_quota_is_refused_with_nothing_stored(storage):
    async with capped(storage=storage, tenant=20) as rt:
        for user in "ab":
            await session(rt, user=user).send("q")
        me = rt.scope("acme", "c")
        task = llm_task(ScriptedModel(), LlmCall("s", "{}"), runs_in="loop")
        for attempt in (
            lambda: me.session("x").send("q"),
            lambda: me.complete(QUESTION),
            lambda: rt.pool.run(task, tenant="acme"),
        ):
            with pytest.raises(QuotaExceededError, match=r"this tenant .* 2027-01-16") as refusal:
                await attempt()
        assert isinstance(refusal.value, OverloadedError)
        assert refusal.value.retry_after == 12 * 3600
        assert await me.sessions() == []
        await session(rt, tenant="rival").send("q")
        renews = datetime(2027, 1, 16, tzinfo=UTC)
        assert await rt.quota("acme") == QuotaStatus(Quota(tokens=20, per="day"), 20, renews)
        assert await rt.quota("acme", "a") is await rt.quota("rival") is None


async def test_each_user_has_a_quota_of_their_own_which_deleting_does_not_reset():
    async with capped(user=10, tenant=1000) as rt:
        await session(rt, user="a").send("q")
        await session(rt, user="a").delete()
        with pytest.raises(QuotaExceededError, match="this user"):
            await session(rt, user="a").send("q")
        await session(rt, user="b").send("q")
        assert [(await rt.quota("acme", user)).used for user in ("a", None)] == [10, 20]


@pytest.mark.parametrize(("per", "last_day"), [("day", 15), ("month", 31)])
async def test_a_quota_renews_at_midnight_utc(per, last_day, set_clock):
    async with capped(tenant=10, per=per) as rt:
        await session(rt, "a").send("q")
        set_clock(2027, 1, last_day, 23, 59)
        with pytest.raises(QuotaExceededError) as refusal:
            await session(rt, "b").send("q")
        assert refusal.value.retry_after == 60
        set_clock(*((2027, 1, 16) if per == "day" else (2027, 2, 1)))
        await session(rt, "b").send("q")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_processes_share_a_quota(database):
    async with capped(storage=database, user=30) as one, capped(storage=database, user=30) as two:
        await session(one, "a").send("q")
        await session(two, "b").send("q")
        await session(one, "c").send("q")
        for rt in (one, two):
            with pytest.raises(QuotaExceededError):
                await session(rt, "d").send("q")


async def test_a_turn_stops_before_its_next_call_and_reads_the_same_elsewhere():
    def find() -> str:
        """Find it."""
        return "found"

    model, storage = ScriptedModel([[NINE, call("find")]]), MemoryStorage()
    async with capped(Agent(model, tools=[find]), storage, tenant=10) as rt:
        with pytest.raises(QuotaExceededError):
            await session(rt).send("q")
        assert await statuses(session(rt)) == ["failed"]
    async with capped(storage=storage) as rt:
        with pytest.raises(QuotaExceededError) as refusal:
            await (await session(rt).turn(1)).result()
    assert (refusal.value.retry_after, len(model.calls)) == (12 * 3600, 1)


async def test_a_handlers_slot_is_refused():
    async def body(turn):
        while True:
            async with turn.model_slot() as slot:
                slot.report_usage(Usage(4, 1))

    async with capped(Handler(body), tenant=20) as rt:
        with pytest.raises(QuotaExceededError):
            await session(rt).send("q")
        assert (await rt.quota("acme")).used == 20
        assert rt.statistics().pool.running == 0


async def test_a_repeated_request_still_gets_the_reply_that_used_up_the_quota():
    async with capped(tenant=10) as rt:
        reply = await session(rt).send("q", request_id="r")
        assert await session(rt).send("q", request_id="r") == reply
        for name in ("chat", "new"):
            with pytest.raises(QuotaExceededError):
                await session(rt, name).send("q", request_id="other")
        assert [each.turns for each in await rt.scope("acme", "u1").sessions()] == [1]


async def test_calls_that_wait_for_a_slot_do_not_overshoot():
    go = anyio.Event()
    model = ScriptedModel(lambda _: [go, NINE])
    async with capped(Agent(model), tenant=50, max_concurrency=2) as rt:
        turns = [await session(rt, f"s{number}").start("q") for number in range(40)]
        go.set()
        for turn in turns:
            async for _ in turn.events():
                pass
    assert len(model.calls) in (5, 6)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_turns_that_wait_for_a_reading_keep_their_order():
    async with capped(tenant=10**6, user=10**6) as rt:
        async with anyio.create_task_group() as tasks:
            for number in range(12):
                tasks.start_soon(session(rt).send, str(number))
                await anyio.lowlevel.checkpoint()
        assert texts(await session(rt).history())[::2] == list(map(str, range(12)))


async def test_a_summary_waits_for_the_quota_to_renew(set_clock, monkeypatch, caplog):
    monkeypatch.setattr(summarizer, "SWEEP_INTERVAL", 0.01)
    monkeypatch.setattr(queue, "_FIRST_DELAY", 0.01)
    storage, writer = MemoryStorage(), ScriptedModel("short")
    memory = RollingSummary(max_messages=4, keep_messages=2)
    async with capped(Agent(ScriptedModel(NINE), memory=memory), storage) as rt:
        await session(rt).append(dialogue(6))
        await session(rt).send("q")  # It moves the cut, and leaves the summary to be written.
    refused, schedule = anyio.Event(), queue.JobQueue._schedule_retry
    monkeypatch.setattr(
        queue.JobQueue, "_schedule_retry", lambda *args: (schedule(*args), refused.set())
    )
    memory = RollingSummary(model=writer, max_messages=4, keep_messages=2)
    async with capped(Agent(ScriptedModel(), memory=memory), storage, tenant=10) as rt:
        await refused.wait()
        assert not writer.calls
        set_clock(2027, 1, 16)
        await writer.wait_for_calls(1)
    assert not caplog.records


async def test_embeddings_wait_for_the_quota_to_renew(set_clock, monkeypatch, caplog):
    monkeypatch.setattr(indexer, "SWEEP_INTERVAL", 0.01)
    monkeypatch.setattr(queue, "_MAX_RETRY_DELAY", 0)  # As after the last retry.
    storage, embedder = MemoryStorage(), Embedder()
    async with capped(storage=storage) as rt:
        await session(rt).send("q")
    agent = Agent(ScriptedModel(), recall=Recall(embeddings=embedder))
    async with capped(agent, storage, tenant=10) as rt:
        with pytest.raises(QuotaExceededError):
            await session(rt).wait_until_indexed()
        assert not embedder.calls
        set_clock(2027, 1, 16)
        await embedder.was_called.wait()
    assert not caplog.records


async def test_an_old_reading_serves_while_reads_fail_but_none_does_not(monkeypatch):
    async def fail(*_):
        raise StorageError("The read failed.")

    monkeypatch.setattr(quotas, "MAX_READING_AGE", 0)
    async with capped(storage=(storage := MemoryStorage()), user=1000) as rt:
        await session(rt, user="a").send("q")
        storage.spent = fail
        await session(rt, user="a").send("q")
        with pytest.raises(StorageError):
            await session(rt, user="b").send("q")


async def test_a_tenant_with_no_quota_reads_nothing():
    async with capped(storage=(link := Connection(MemoryStorage())), tenant=10) as rt:
        await session(rt, tenant="rival").send("q")
    assert link.calls["spent"] == 0


@pytest.mark.parametrize("fields", [{"tokens": -1, "per": "day"}, {"tokens": 1, "per": "week"}])
def test_a_bad_quota_is_refused(fields):
    with pytest.raises(InvalidInputError, match=r"Quota: (tokens|per)"):
        Quota(**fields)


def test_a_quota_with_unnamed_arguments_says_how_to_name_them():
    with pytest.raises(TypeError, match="Quota, as in tokens="):
        Quota(5, "day")
