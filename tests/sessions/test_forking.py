from contextlib import nullcontext
from functools import partial

import anyio
import pytest

from runtime import (
    Agent,
    ConflictError,
    InvalidInputError,
    Limits,
    NotFoundError,
    RollingSummary,
    StorageError,
    open_runtime,
)
from runtime.storage.base import Lane
from runtime.storage.restore import Fork
from runtime.storage.session_writes import Delete
from runtime.testing import ScriptedModel
from tests.files import image
from tests.kit import FlakyStorage, dialogue, once, session, texts
from tests.sessions.feeds.kit import two_runtimes
from tests.sessions.test_replacing import echo_words, turns_in

pytestmark = pytest.mark.anyio


async def test_a_fork_has_the_live_turns_and_their_files_and_outlives_its_origin(database):
    model, photo = ScriptedModel("Fine."), image()
    async with open_runtime(Agent(model), storage=database) as rt:
        chat = session(rt)
        await chat.send("Typo.")
        await chat.send("Look.", replace=1, attachments=[photo], request_id="a")
        await chat.append(dialogue(600))
        await chat.rename("Plans")
        copy = await chat.fork("Plan-B", before=602)
        await chat.delete()

        history = await copy.history(replaced=True)
        assert texts(history) == ["Look.", "Fine.", *(m["content"] for m in dialogue(599))]
        assert [(m.turn, m.replaces) for m in history[::2]] == [(n, None) for n in range(1, 601)]
        assert (await copy.attachment(photo.id)).data == photo.data
        assert not (await rt.usage("acme")).output_tokens
        assert (await copy.send("Another text.", request_id="a")).turn == 601
        [info] = await rt.scope("acme", "u1").sessions()
        assert (info.conversation, info.title) == ("plan-b", "Plans")


async def test_a_fork_keeps_a_summary_only_if_it_has_all_that_the_summary_covers():
    agent = Agent(ScriptedModel("Fine."), memory=RollingSummary(model=ScriptedModel(echo_words)))
    async with open_runtime(agent, storage="memory://") as rt:
        chat = session(rt)
        await chat.append(dialogue(5, first=900))
        await chat.send("Better.", replace=1)
        await chat.append(dialogue(60, first=7))
        await chat.summarize()
        await chat.send("So?")
        whole, early = await chat.fork("whole"), await chat.fork("early", before=20)
        assert await whole.summary() == await chat.summary() is not None
        assert (await whole.preview("And?")).messages == (await chat.preview("And?")).messages
        assert await early.summary() is None
        assert turns_in(await early.preview("And?")) == set(range(7, 20))


async def test_an_open_turn_is_not_copied():
    go_on = anyio.Event()
    async with open_runtime(
        Agent(ScriptedModel(["One.", [go_on, "Two."]])), storage="memory://"
    ) as rt:
        chat = session(rt)
        await chat.send("First.")
        await chat.start("Second.")
        assert texts(await (await chat.fork("copy")).history()) == ["First.", "One."]
        assert await (await chat.fork("empty", before=1)).history() == []
        go_on.set()


async def test_of_two_forks_to_one_name_one_is_refused(storage):
    async with open_runtime(Agent(ScriptedModel()), storage=storage) as rt:
        won = []

        async def fork(name):
            await session(rt, name).send(name)
            try:
                won.append((name, await session(rt, name).fork("copy")))
            except ConflictError:
                won.append(None)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(fork, "a")
            tasks.start_soon(fork, "b")
        [(name, copy)] = filter(None, won)
        assert texts(await copy.history()) == [name, f"You said: {name}"]


async def test_a_fork_that_is_refused_or_fails_stores_nothing():
    storage, limits = FlakyStorage(), Limits(max_fork_bytes=10_000)
    async with open_runtime(Agent(ScriptedModel()), storage=storage, limits=limits) as rt:
        chat = session(rt)
        with pytest.raises(NotFoundError):
            await chat.fork("copy")
        await chat.append(dialogue(3))
        storage.fail = once(Fork)
        for error, name, before in (
            (ConflictError, "CHAT", 2),
            (InvalidInputError, "", 2),
            (InvalidInputError, "copy", 0),
            (InvalidInputError, "copy", None),
            (StorageError, "copy", 2),
        ):
            with pytest.raises(error):
                await chat.fork(name, before=before)
        assert len(await rt.scope("acme", "u1").sessions()) == 1


async def test_others_go_on_while_a_large_fork_is_stored():
    class SlowBulk(FlakyStorage):
        async def commit(self, process, writes):
            if isinstance(writes[0], Fork):
                assert writes[0].lane is Lane.BULK
                began.set()
                await go_on.wait()
            return await super().commit(process, writes)

    began, go_on = anyio.Event(), anyio.Event()
    async with open_runtime(Agent(ScriptedModel()), storage=SlowBulk()) as rt:
        await session(rt).append(dialogue(600))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(session(rt).fork, "copy")
            await began.wait()
            await session(rt).send("The origin goes on too.")
            assert await session(rt, "copy").history() == []
            go_on.set()
        assert len(await session(rt, "copy").history()) == 1200


@pytest.mark.parametrize("held", [Fork, Delete])
async def test_a_fork_that_overlaps_an_erasure_keeps_none_of_its_words(held):
    class Holding(FlakyStorage):
        async def commit(self, process, writes):
            if isinstance(writes[0], held):
                began.set()
                await go_on.wait()
            return await super().commit(process, writes)

    async def fork():
        with pytest.raises(NotFoundError) if held is Fork else nullcontext():
            await session(one).fork("a-copy")

    began, go_on = anyio.Event(), anyio.Event()
    async with two_runtimes(Agent(ScriptedModel()), Holding()) as (one, two):
        await session(one).append(dialogue(2))
        erase = partial(two.erase_user, "acme", "u1")
        slow, quick = (fork, erase) if held is Fork else (erase, fork)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(slow)
            await began.wait()
            await quick()
            go_on.set()
        assert await one.scope("acme", "u1").sessions() == []
