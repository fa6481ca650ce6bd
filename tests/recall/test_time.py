"""What happens in the background, on a virtual clock."""

from itertools import pairwise

import anyio
import pytest

from runtime import Agent, Limits, ModelError, Recall, SlidingWindow, open_runtime
from runtime.jobs.indexer import SWEEP_INTERVAL
from runtime.recall.index_cache import MAX_IDLE
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from runtime.values.limits import TenantLimit
from tests.kit import dialogue, session
from tests.recall.kit import Topics, reasons, user

pytestmark = pytest.mark.trio


@pytest.fixture(autouse=True)
def _no_threads(monkeypatch):
    """The clock would jump while a thread works."""

    async def run_here(work, *args, **options):
        await anyio.lowlevel.checkpoint()
        return work(*args)

    monkeypatch.setattr(anyio.to_thread, "run_sync", run_here)


def agent(embeddings=None):
    return Agent(ScriptedModel("a"), memory=SlidingWindow(1), recall=Recall(embeddings=embeddings))


class Counting(MemoryStorage):
    reads = 0

    async def turns(self, *span):
        self.reads += 1
        return await super().turns(*span)


async def test_appends_and_turns_are_embedded_in_the_background_and_once(autojump_clock):
    topics = Topics()
    async with open_runtime(agent(topics), storage="memory://") as rt:
        for messages in (user("one"), [{"role": "assistant", "content": "two"}], user("three")):
            await session(rt).append(messages)
            await anyio.sleep(1)
        await session(rt).send("three")
        await anyio.sleep(1)
    # The second "three" is the turn's question.
    assert topics.texts == ["one", "two", "three", "three", "a"]


async def test_a_restart_catches_up_and_reads_no_session_that_is_up_to_date(autojump_clock):
    storage, topics = Counting(), Topics()
    async with open_runtime(agent(), storage=storage) as rt:
        await session(rt).append(dialogue(2))
    async with open_runtime(agent(topics), storage=storage):
        await anyio.sleep(1)
    assert topics.texts == ["q1", "a1", "q2", "a2"]
    storage.reads = 0
    async with open_runtime(agent(topics), storage=storage):
        await anyio.sleep(SWEEP_INTERVAL + 1)
    assert storage.reads == 0


async def test_two_processes_do_not_embed_a_session_twice(autojump_clock):
    storage, topics = MemoryStorage(), Topics()
    topics.before = lambda texts: anyio.sleep(1)
    async with (
        open_runtime(agent(topics), storage=storage) as one,
        open_runtime(agent(topics), storage=storage) as two,
    ):
        await session(one).append(dialogue(150))
        await session(two).wait_until_indexed()
        assert len(topics.texts) == 300


async def test_a_failing_model_is_asked_ever_more_rarely_and_then_caught_up_with(autojump_clock):
    topics, times = Topics(), []

    async def fail(texts):
        times.append(anyio.current_time())
        raise ModelError("bad key", kind="auth")

    topics.before = fail
    async with open_runtime(agent(topics), storage="memory://") as rt:
        await anyio.sleep(1)
        await session(rt).append(user("one"))
        await anyio.sleep(100)
        gaps = [later - earlier for earlier, later in pairwise(times)]
        assert len(gaps) == 6
        assert all(later > 1.5 * earlier for earlier, later in pairwise(gaps))
        with pytest.raises(ModelError, match="bad key"):
            await session(rt).wait_until_indexed()
        await anyio.sleep(100)
        topics.before = None
        await anyio.sleep(SWEEP_INTERVAL)
        assert topics.texts == ["one"]


async def test_a_question_that_is_not_embedded_in_time_goes_by_words_and_is_counted(autojump_clock):
    topics = Topics()
    async with open_runtime(agent(topics), storage="memory://") as rt:
        await session(rt).append([*user("My puppy"), *dialogue(9)])
        await session(rt).wait_until_indexed()
        charged = []

        async def hang(texts):
            charged.extend(rt.statistics().pool.tenants)
            await anyio.sleep_forever()

        topics.before = hang
        assert reasons(await session(rt).preview("Puppy?"))["My puppy"] == "recalled"
        statistics = rt.statistics().recall
        assert (statistics.words_only, statistics.late, statistics.failed) == (1, 0, 0)
        assert charged == ["acme"]


async def test_without_embeddings_there_is_no_indexer_and_a_factory_is_not_asked_more(
    autojump_clock,
):
    asked = []

    def factory(key):
        asked.append(key)
        return agent()

    async with open_runtime(factory, storage="memory://") as rt:
        actors = rt.statistics().actors.running
        await session(rt).append(dialogue(2))
        await session(rt).send("q")
        await anyio.sleep(SWEEP_INTERVAL + 1)
        assert (len(asked), rt.statistics().actors.running) == (1, actors)

        topics = Topics()
        await session(rt).send("mine", agent=agent(topics))
        await anyio.sleep(1)
        assert {"q1", "mine", "a"} <= set(topics.texts)


async def test_the_copy_of_a_session_that_another_process_deleted_expires(autojump_clock):
    storage = MemoryStorage()
    async with (
        open_runtime(agent(), storage=storage) as one,
        open_runtime(agent(), storage=storage) as two,
    ):
        await session(one).append(user("secret"))
        assert await two.scope("acme", "u1").search("secret")
        await session(one).delete()
        assert two.statistics().recall.passages == 1
        await anyio.sleep(MAX_IDLE * 1.2)
        assert two.statistics().recall.passages == 0


async def test_a_huge_scope_and_small_ones_do_not_push_each_other_out(autojump_clock):
    storage, limits = Counting(), Limits(max_indexed_passages=500)
    async with open_runtime(agent(), storage=storage, limits=limits) as rt:
        for tenant, turns in (("small", 10), ("huge", 400)):
            await session(rt, tenant=tenant).append(dialogue(turns))
            await rt.scope(tenant, "u1").search("q1")
        storage.reads = 0
        for tenant in ("small", "huge"):
            assert await rt.scope(tenant, "u1").search("q1")
        assert storage.reads == 0


async def test_two_models_do_not_take_a_long_session_from_each_other_for_ever(autojump_clock):
    class Distant(MemoryStorage):
        async def release_lease(self, *args):
            await super().release_lease(*args)
            await anyio.sleep(1)

    storage, old, new = Distant(), Topics("old"), Topics("new")
    async with open_runtime(agent(), storage=storage) as rt:
        await session(rt).append(dialogue(150))
    async with open_runtime(agent(old), storage=storage), open_runtime(agent(new), storage=storage):
        await anyio.sleep(30)
    assert len(old.texts) + len(new.texts) <= 600


@pytest.mark.parametrize(
    "limits", [Limits(max_concurrency=4), Limits(default_tenant=TenantLimit(max_in_flight=4))]
)
async def test_hung_indexing_leaves_slots_of_a_small_pool_to_turns(autojump_clock, limits):
    topics = Topics()
    topics.before = lambda texts: anyio.sleep_forever()
    async with open_runtime(agent(topics), storage="memory://", limits=limits) as rt:
        for name in "abcd":
            await session(rt, name).append(user("one"))
        await anyio.sleep(1)
        with anyio.fail_after(5):
            await session(rt).send("q")
