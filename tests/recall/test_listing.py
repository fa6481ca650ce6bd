"""An index follows storage exactly, and reads little to do so however large its scope is."""

from copy import deepcopy

import anyio
import pytest

from runtime import Agent, Recall, SessionKey, SlidingWindow, open_runtime
from runtime.recall.listing import ROWS_PER_SEARCH, SMALL_SCOPE
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.session_writes import Append
from runtime.testing import ScriptedModel
from runtime.values.messages import PromptMessage, Role
from runtime.values.records import NewMessage
from tests.kit import dialogue, session, texts
from tests.recall.kit import user

pytestmark = pytest.mark.anyio

LARGE = 2 * SMALL_SCOPE
AGENT = Agent(ScriptedModel("ok"), recall=Recall(reach="scope", timeout=60))


class Counting(MemoryStorage):
    rows = 0

    def counted(self, rows):
        self.rows += len(rows)
        return rows

    async def turns(self, *span):
        return self.counted(await super().turns(*span))

    async def scan(self, scan):
        return self.counted(await super().scan(scan))

    async def sessions(self, keys):
        return self.counted(await super().sessions(keys))

    async def recent_sessions(self, *page):
        return self.counted(await super().recent_sessions(*page))


async def fill(rt, sessions):
    for n in range(sessions):
        await session(rt, f"s{n}").append(user(f"note{n}"))


async def found(rt, query):
    return sorted(texts(await rt.scope("acme", "u1").search(query)))


async def append_long_ago(rt, name, text):
    """As an import does, or a process whose clock is behind."""
    message = NewMessage(PromptMessage(Role.USER, text))
    write = Append(SessionKey("acme", "u1", "default", name), [message], 1)
    await rt._parts.services.submit(write).wait()


async def test_a_warm_turn_reads_no_more_in_a_larger_scope_even_after_a_deletion():
    async def rows_read(sessions):
        async with open_runtime(AGENT, storage=(storage := Counting())) as rt:
            await fill(rt, sessions)
            await session(rt).send("note1")
            storage.rows = 0
            await session(rt).send("note2")
            await session(rt, "s0").delete()
            await session(rt).send("note3")
            return storage.rows

    assert await rows_read(5 * LARGE) == await rows_read(LARGE) < SMALL_SCOPE


@pytest.mark.parametrize("deleted", [0, LARGE, 2 * LARGE - 1])
async def test_a_deletion_by_another_process_is_found_without_listing_the_scope(deleted):
    async with (
        open_runtime(AGENT, storage=(storage := Counting())) as one,
        open_runtime(AGENT, storage=storage) as two,
    ):
        await fill(two, 2 * LARGE)
        await found(one, "note1")
        await session(two, f"s{deleted}").delete()
        storage.rows = 0
        await found(one, "note1")
        assert storage.rows < SMALL_SCOPE
        assert one.statistics().recall.passages == 2 * LARGE - 1


async def test_a_warm_turn_reads_no_more_in_a_longer_session():
    async def rows_read(turns):
        agent = Agent(ScriptedModel("ok"), memory=SlidingWindow(2), recall=Recall(timeout=60))
        async with open_runtime(agent, storage=(storage := Counting())) as rt:
            await session(rt).append(dialogue(turns))
            await session(rt).send("q1")
            storage.rows = 0
            await session(rt).send("q2")
            return storage.rows

    assert await rows_read(1000) == await rows_read(10)


async def test_a_deleted_session_leaves_its_scopes_index_with_no_further_search():
    async with open_runtime(AGENT, storage="memory://") as rt:
        await fill(rt, 10)
        assert await found(rt, "note0") == ["note0"]
        await session(rt, "s0").delete()
        with anyio.fail_after(30):
            while rt.statistics().recall.passages != 9:
                await anyio.lowlevel.checkpoint()
        await session(rt, "s0").append(user("namesake"))
        assert await found(rt, "note0 note1 namesake") == ["namesake", "note1"]


async def test_a_large_scope_follows_another_process(storage):
    storage = MemoryStorage() if storage == "memory://" else storage
    async with (
        open_runtime(AGENT, storage=storage) as one,
        open_runtime(AGENT, storage=storage) as two,
    ):
        await append_long_ago(two, "old", "secret")
        await fill(two, LARGE)
        assert await found(one, "secret") == ["secret"]

        for n in range(20):
            await session(two, f"s{n}").append(user(f"news{n}"))
        assert await found(one, "news0 news19") == ["news0", "news19"]

        await append_long_ago(two, "imported", "imported")
        assert await found(one, "imported") == ["imported"]

        await append_long_ago(one, "imported", "own")
        assert await found(one, "own") == ["own"]

        # Neither the number of sessions nor the latest ones show this.
        await session(two, "old").delete()
        await append_long_ago(two, "old", "no secret")
        assert await found(one, "secret") == ["no secret"]

        await session(two, "old").delete()
        assert await found(one, "other") == []
        assert one.statistics().recall.passages == LARGE + 22


async def test_a_backdated_change_by_another_process_is_found_after_some_searches():
    storage = MemoryStorage()
    async with (
        open_runtime(AGENT, storage=storage) as one,
        open_runtime(AGENT, storage=storage) as two,
    ):
        await append_long_ago(two, "old", "first")
        await fill(two, LARGE)
        await found(one, "first")
        await append_long_ago(two, "old", "second")
        for _ in range(LARGE // ROWS_PER_SEARCH):
            await found(one, "second")
        assert await found(one, "second") == ["second"]


@pytest.mark.parametrize(("conversation", "others"), [("trip", 0), (None, 0), (None, LARGE)])
@pytest.mark.parametrize("lost", [1, 3])
@pytest.mark.parametrize("written_since", [0, 1, 3, 5])
async def test_after_a_failover_search_finds_what_storage_has(
    conversation, others, lost, written_since
):
    storage = MemoryStorage()
    async with open_runtime(Agent(ScriptedModel("ok")), storage=storage) as rt:
        me, chat = rt.scope("acme", "u1"), session(rt, "trip")
        await chat.send("go somewhere")
        await fill(rt, others)
        replica = deepcopy(vars(storage))
        for n in range(lost):
            await chat.send(f"go to Oslo {n}")
        assert len(await me.search("Oslo", conversation=conversation)) == lost
        vars(storage).update(replica)
        for n in range(written_since):
            await chat.send(f"go to Bergen {n}")
        hits = await me.search("go", conversation=conversation)
        assert sorted(texts(hits)) == sorted(texts(await chat.history())[::2])
