import asyncio
import sqlite3
import threading
from contextlib import closing

import anyio
import pytest

from runtime import Agent, Limits, StorageError, Usage, open_runtime
from runtime.storage import fair_reads
from runtime.storage.base import READ_SLOTS
from runtime.storage.fair_reads import ReadLane
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.session_writes import Delete
from runtime.storage.sql import reads
from runtime.testing import ScriptedModel
from tests.kit import dialogue, session, texts

pytestmark = pytest.mark.anyio


class Gated(MemoryStorage):
    """Once `gate` is set, each read of the noisy tenant needs one release of it."""

    turn_read_slots = READ_SLOTS
    gate = None

    def __init__(self):
        super().__init__()
        self.noisy_reads = 0
        self.pages = []
        self.after_page = None

    async def _wait(self, tenant):
        if self.gate and tenant == "noisy":
            self.noisy_reads += 1
            await self.gate.acquire()

    async def session(self, key):
        await self._wait(key.tenant)
        return await super().session(key)

    async def scan(self, scan):
        await self._wait(scan.owner[0] if scan.owner else None)
        return await super().scan(scan)

    async def recent_sessions(self, scope, limit, offset):
        await self._wait(scope[0])
        return await super().recent_sessions(scope, limit, offset)

    async def turns(self, session_id, first, last):
        if stored := self._by_id.get(session_id):
            await self._wait(stored.record.key.tenant)
        self.pages.append(page := await super().turns(session_id, first, last))
        if self.after_page:
            await self.after_page()
        return page

    async def end_two_reads(self):
        """The first slot goes to the noisy tenant, which began to wait before anyone else."""
        for _ in range(2):
            self.gate.release()
            await anyio.wait_all_tasks_blocked()

    def open_gate(self):
        gate, self.gate = self.gate, None
        while gate.statistics().tasks_waiting:
            gate.release()


def runtime(storage):
    return open_runtime(Agent(ScriptedModel("a")), storage=storage)


READS = {
    "history": lambda rt, n: session(rt, tenant="noisy").history(),
    "listing": lambda rt, n: rt.scope("noisy", "u1").sessions(limit=5),
    "preview": lambda rt, n: session(rt, tenant="noisy").preview("q"),
    "search": lambda rt, n: rt.scope("noisy", f"u{n}").search("q"),
    "usage": lambda rt, n: rt.usage("noisy"),
}


@pytest.mark.parametrize("kind", READS)
async def test_a_flood_of_reads_holds_up_no_turn_and_others_reads_overtake_it(kind):
    async with runtime(storage := Gated()) as rt, anyio.create_task_group() as tasks:
        await session(rt).append(dialogue(1))
        storage.gate = anyio.Semaphore(0)
        for number in range(30):
            tasks.start_soon(READS[kind], rt, number)
        await anyio.wait_all_tasks_blocked()
        assert storage.noisy_reads == READ_SLOTS

        await session(rt).send("q2")
        assert len(storage.pages) == 1  # The turn had to read its history.

        listed = anyio.Event()

        async def list_quietly():
            assert len(await rt.scope("acme", "u1").sessions(limit=5)) == 1
            listed.set()

        tasks.start_soon(list_quietly)
        await anyio.wait_all_tasks_blocked()
        await storage.end_two_reads()
        assert listed.is_set()
        storage.open_gate()


async def test_a_flood_of_cold_turns_does_not_starve_another_tenants():
    async with runtime(storage := Gated()) as rt, anyio.create_task_group() as tasks:
        noisy = [session(rt, f"c{number}", tenant="noisy") for number in range(30)]
        for chat in (*noisy, session(rt)):
            await chat.append(dialogue(1))
        storage.gate = anyio.Semaphore(0)
        for chat in noisy:
            tasks.start_soon(chat.send, "q2")
        await anyio.wait_all_tasks_blocked()
        turn = await session(rt).start("q2")
        await anyio.wait_all_tasks_blocked()
        assert storage.noisy_reads == READ_SLOTS
        await storage.end_two_reads()
        assert (await turn.result()).text == "a"
        storage.open_gate()


async def test_cancelled_reads_give_their_slots_back():
    reader = ReadLane(storage := Gated(), Limits()).of(("noisy",))
    storage.gate = anyio.Semaphore(0)
    for round_number in (1, 2):
        async with anyio.create_task_group() as tasks:
            for _ in range(10):
                tasks.start_soon(reader.usage, ("noisy",))
            await anyio.wait_all_tasks_blocked()
            before_cancelling = storage.noisy_reads
            tasks.cancel_scope.cancel()
        assert before_cancelling == READ_SLOTS, round_number
        storage.noisy_reads = 0


@pytest.mark.parametrize("count", [99, 100, 101, 350, 1000])
async def test_a_long_history_is_read_whole_in_bounded_pages(count):
    async with runtime(storage := Gated()) as rt:
        await session(rt).append(messages := dialogue(count))
        assert texts(await session(rt).history()) == [each["content"] for each in messages]
    assert max(sum(len(turn.rows) for turn in page) for page in storage.pages) <= 500


async def test_a_history_that_is_deleted_between_pages_is_empty_and_not_cut_short():
    async with runtime(storage := Gated()) as rt:
        chat = session(rt)
        await chat.append(dialogue(300))
        storage.after_page = lambda: storage.commit(0, [Delete(chat.key)])
        assert await chat.history() == []
    assert storage.pages[0]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_usage_and_whole_listings_add_up_across_pages(database, monkeypatch, anyio_backend):
    monkeypatch.setattr(reads, "_SUMMED_PER_PAGE", 2)
    monkeypatch.setattr(fair_reads, "_SESSIONS_PER_PAGE", 2)
    async with runtime(database) as rt:
        total, names = Usage(), []
        for name in "caedb":
            total += (await session(rt, name).send("q")).usage
            names.insert(0, name)
            assert await rt.usage("acme") == total != Usage()
            listed = await rt.scope("acme", "u1").sessions()
            assert [each.key.conversation for each in listed] == names


@pytest.mark.parametrize("database", ["redis"], indirect=True)
@pytest.mark.parametrize("size", [1000, 1001, 2500])
async def test_redis_gives_one_huge_turn_whole_in_bounded_parts(database, size, monkeypatch):
    messages = [{"role": "assistant", "content": str(number)} for number in range(size)]
    async with runtime(database) as rt:
        await session(rt).append(messages)
        connection, sizes = rt._services.storage._connection, []
        run = connection.run

        async def measured(*arguments, **options):
            sizes.append(repr(answer := await run(*arguments, **options)).count("assistant"))
            return answer

        monkeypatch.setattr(connection, "run", measured)
        assert texts(await session(rt).history()) == [each["content"] for each in messages]
    assert max(sizes) == 1000


@pytest.mark.parametrize("database", ["redis"], indirect=True)
async def test_a_huge_turn_that_is_deleted_between_parts_is_not_cut_short(database, monkeypatch):
    async with runtime(database) as rt:
        await session(rt).append([{"role": "assistant", "content": "x"}] * 1500)
        storage = rt._services.storage
        read = storage._page

        async def read_and_delete(*arguments):
            page = await read(*arguments)
            await session(rt).delete()
            return page

        monkeypatch.setattr(storage, "_page", read_and_delete)
        assert await session(rt).history() == []


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
async def test_a_read_that_asyncio_cancels_keeps_its_slot_until_its_thread_ends(
    database, monkeypatch, anyio_backend
):
    began, may_end, list_sessions = threading.Semaphore(0), threading.Event(), reads.recent_sessions

    def list_slowly(*arguments):
        began.release()
        may_end.wait()
        return list_sessions(*arguments)

    monkeypatch.setattr(reads, "recent_sessions", list_slowly)
    async with runtime(database) as rt:
        noisy, quiet = rt.scope("noisy", "u"), session(rt)
        await quiet.append(dialogue(2))
        slots, listings = rt._services.reads._slots, []
        try:
            for number in range(10):
                listings.append(asyncio.create_task(noisy.sessions(limit=1)))
                if number < READ_SLOTS:
                    await anyio.to_thread.run_sync(began.acquire)
                await anyio.wait_all_tasks_blocked()
                listings[-1].cancel()
                # Whether the task ends before its thread does depends on the version of anyio.
                await anyio.wait_all_tasks_blocked()
            assert slots._free == 0
            await quiet.send("This turn has to read its history.")
            assert not began.acquire(blocking=False)
        finally:
            may_end.set()
        await asyncio.wait(listings)
        assert all(listing.cancelled() for listing in listings)
        assert await noisy.sessions(limit=1) == []
        while slots._free < READ_SLOTS:
            await anyio.lowlevel.checkpoint()


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
async def test_a_whole_page_of_turns_without_rows_is_damage_to_that_session_alone(database):
    async with runtime(database) as rt:
        await session(rt, "broken").append(dialogue(150))
        with closing(sqlite3.connect(database.removeprefix("sqlite:///"))) as file, file:
            file.execute("DELETE FROM runtime_messages")
        await session(rt, "sound").send("Where is my parcel?")
        with pytest.raises(StorageError, match="rows are missing"):
            await session(rt, "broken").history()
        hits = await rt.scope("acme", "u1").search("parcel")
        assert [hit.conversation for hit in hits] == ["sound"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("small", [0, 100], ids=["first page", "later page"])
async def test_a_page_of_history_is_bounded_in_bytes(database, small, monkeypatch, anyio_backend):
    # SQLite's own `length` stops counting at a NUL.
    large = [{**each, "content": "a\0" + "x" * 2**18} for each in dialogue(20)]
    messages, sizes = dialogue(small) + large + dialogue(3), []
    async with runtime(database) as rt:
        await session(rt).append(messages)
        owner, name = (
            (rt._services.storage, "turns") if "redis:" in database else (reads, "turn_range")
        )
        read = getattr(owner, name)

        def measured(turns):
            sizes.append(sum(len(row.content.text) for turn in turns for row in turn.rows))
            return turns

        async def read_on_loop(*span):
            return measured(await read(*span))

        spy = read_on_loop if name == "turns" else lambda *span: measured(read(*span))
        monkeypatch.setattr(owner, name, spy)
        assert texts(await session(rt).history()) == [each["content"] for each in messages]
    assert max(sizes) < 5 * 2**20
