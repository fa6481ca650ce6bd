"""Sessions whose turns wait, are suspended, have resumed or were decided: copied, and erased."""

import json
from datetime import timedelta

import anyio
import pytest

from runtime import (
    Agent,
    ConflictError,
    DecisionEvent,
    Limits,
    Recall,
    RestartEvent,
    Role,
    RollingSummary,
    Tool,
    WaitingEvent,
    open_runtime,
)
from runtime.memory.cleaning import UNKNOWN_OUTCOME
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.urls import open_storage
from runtime.testing import ScriptedModel
from tests.kit import call, session, statuses, texts
from tests.released import dumps
from tests.transfer.kit import dump, jsonl, load

pytestmark = pytest.mark.anyio

ENDED = "approved", "denied", "answered", "resumed"
OPEN = "waiting", "half-decided", "suspended", "approved-and-suspended"


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Shop:
    """The question says which tools are called. Until `opens`, `pack` and "resumed" never end."""

    def __init__(self):
        self.runs = []
        self.model = ScriptedModel(self._script)
        self.opens = anyio.Event()
        self.packing = anyio.Semaphore(0)
        pick = Tool.from_schema("pick", "Ask for a date.", {"type": "object"})
        self.tools = [Tool(self.refund, approval=True), Tool(self.pack, approval=True), pick]
        self.tools += [Tool(self.pack, name="wrap"), Tool(self.refund, name="ship")]

    def open(self, storage, **options):
        agent = Agent(self.model, tools=self.tools, max_parallel_tools=1)
        limits = Limits(shutdown_grace=0)
        return open_runtime(agent, storage=storage, resume=True, limits=limits, **options)

    def _script(self, prompt):
        if (last := prompt.messages[-1]).role is Role.TOOL:
            return "Done"
        refund = call("refund", "c2", reason="scratched")
        return {
            **dict.fromkeys(["approved", "denied", "waiting"], refund),
            "answered": call("pick"),
            "resumed": [self.opens, "Done"],
            "half-decided": [refund, call("refund", "c3", reason="late")],
            "suspended": [call("wrap"), call("ship", "c2", reason="packed")],
            "approved-and-suspended": [call("pack"), refund],
        }.get(last.text, "Done")

    async def refund(self, reason: str) -> str:
        self.runs.append(reason)
        return "refunded"

    async def pack(self) -> str:
        self.runs.append("pack")
        self.packing.release()
        await anyio.sleep_forever()


async def begin(rt, name):
    return await session(rt, name).start(name, request_id="r", instructions="Be curt.")


async def store_ended_turns(storage):
    async with (shop := Shop()).open(storage) as rt:
        await begin(rt, "resumed")
        await shop.model.wait_for_calls(1)
    shop.opens.set()
    async with shop.open(storage) as rt:
        for name, decide in {
            "approved": lambda turn, call_id: turn.approve(call_id),
            "denied": lambda turn, call_id: turn.deny(call_id, "Too much."),
            "answered": lambda turn, call_id: turn.answer(call_id, "Monday"),
        }.items():
            turn = await begin(rt, name)
            await decide(turn, (await turn.pending())[0].id)
        for name in ENDED:
            await (await session(rt, name).turn(1)).result()


async def store_open_turns(storage):
    """Each of them has a call that has not started, and that may yet run in this storage."""
    async with (shop := Shop()).open(storage) as rt:
        for name, approvals in {"waiting": 0, "half-decided": 1, OPEN[3]: 2}.items():
            turn = await begin(rt, name)
            for pending in (await turn.pending())[:approvals]:
                await turn.approve(pending.id)
        await begin(rt, "suspended")
        for _ in range(2):
            await shop.packing.acquire()
    assert shop.runs == ["pack", "pack"]


async def read(rt, name):
    chat = session(rt, name)
    return await chat.history(), [event async for event in await chat.turn(1)]


def without_session_id(message):
    """A copy is another session. The rest of an id is the message's turn and row."""
    return message.id.partition("-")[2], message.text, message.created_at, message.status


async def test_ended_turns_keep_their_events_positions_and_row_numbers_in_a_copy(database):
    await store_ended_turns(original := MemoryStorage())
    exported = await dump(original)
    async with open_storage(database) as copy:
        assert await load(copy, exported) == ["new"] * len(ENDED)
        assert await load(copy, exported) == ["unchanged"] * len(ENDED)
        assert await dump(copy) == exported
        kinds = set()
        async with Shop().open(original) as here, Shop().open(copy) as there:
            for name in ENDED:
                (history, events), (copied, replayed) = [await read(r, name) for r in (here, there)]
                assert replayed == events
                assert [*map(without_session_id, copied)] == [*map(without_session_id, history)]
                turn = await session(there, name).turn(1)
                for index, event in enumerate(events[:-1], 1):
                    assert [each async for each in turn.events(event.position)] == events[index:]
                kinds |= {type(event) for event in events}
        assert kinds >= {WaitingEvent, DecisionEvent, RestartEvent}


async def test_a_copy_of_an_open_turn_never_runs_its_calls_even_when_asked_again(database):
    await store_open_turns(database)
    async with open_storage(database) as original:
        await load(copy := MemoryStorage(), await dump(original))
    async with (shop := Shop()).open(copy) as rt:
        assert [each async for each in rt.waiting_turns("acme")] == []
        for name in OPEN:
            chat, turn = session(rt, name), await session(rt, name).turn(1)
            assert (turn.status, await turn.pending()) == ("interrupted", [])
            waits = [event async for event in turn if isinstance(event, WaitingEvent)]
            for wait in waits if name in OPEN[:2] else ():
                with pytest.raises(ConflictError, match="is interrupted"):
                    await turn.approve(wait.calls[-1].id)
            assert (await chat.send(name, request_id="r")).text == "Done"
            assert texts(shop.model.prompts[-1])[-1] == UNKNOWN_OUTCOME
    assert shop.runs == []

    # The original is none the worse for having been exported.
    async with shop.open(database) as rt:
        for name in OPEN:
            turn = await session(rt, name).turn(1)
            for pending in await turn.pending():
                await turn.approve(pending.id)
            await turn.result()
    assert sorted(shop.runs) == ["late", "packed", *["scratched"] * 3]


async def test_a_retry_in_a_copy_that_is_then_resumed_still_runs_no_copied_call():
    await store_open_turns(original := MemoryStorage())
    await load(copy := MemoryStorage(), await dump(original))
    stalled = Shop()
    stalled.model = ScriptedModel(delay=3600)
    async with stalled.open(copy) as rt:
        for name in OPEN:
            await begin(rt, name)
        await stalled.model.wait_for_calls(len(OPEN))
    async with (shop := Shop()).open(copy) as rt:
        for name in OPEN:
            assert (await (await session(rt, name).turn(1)).result()).text == "Done"
    assert stalled.runs == shop.runs == []


async def test_a_later_export_brings_a_copy_of_an_open_turn_up_to_date():
    await store_open_turns(original := MemoryStorage())
    await load(copy := MemoryStorage(), await dump(original))
    async with Shop().open(original) as rt:
        for name in OPEN:
            turn = await session(rt, name).turn(1)
            for pending in await turn.pending():
                await turn.deny(pending.id)
            await turn.result()
    assert await load(copy, await dump(original)) == ["updated"] * len(OPEN)
    assert await dump(copy) == await dump(original)


async def test_an_import_leaves_the_open_turns_that_it_was_exported_from_as_they_are():
    await store_open_turns(original := MemoryStorage())
    assert await load(original, await dump(original)) == ["unchanged"] * len(OPEN)
    async with Shop().open(original) as rt:
        assert await statuses(session(rt, "waiting")) == ["waiting"]


async def test_erasure_leaves_no_note_option_or_index_entry(database):
    await store_ended_turns(database)
    await store_open_turns(database)
    words = ["acme", "scratched", "Be curt.", "max_chars", "half-decided"]
    assert await anyio.to_thread.run_sync(dumps.words_in, database, words) == words
    async with open_runtime(Agent(ScriptedModel()), storage=database) as rt:
        assert await rt.erase_user("acme", "u1") == len(ENDED + OPEN)
        # The tenant's charges stay.
        assert await anyio.to_thread.run_sync(dumps.words_in, database, words) == ["acme"]
        await rt.erase_tenant("acme")
    assert await anyio.to_thread.run_sync(dumps.words_in, database, words) == []


async def test_retention_deletes_decided_and_resumed_turns_and_spares_open_ones(database):
    await store_ended_turns(database)
    await store_open_turns(database)
    idle = timedelta(microseconds=1)
    async with open_runtime(Agent(ScriptedModel()), storage=database, retention=idle) as rt:
        me = rt.scope("acme", "u1")
        while len(await me.sessions()) > len(OPEN):
            await anyio.lowlevel.checkpoint()
    async with open_runtime(Agent(ScriptedModel()), storage=database) as rt:
        assert {each.conversation for each in await rt.scope("acme", "u1").sessions()} == {*OPEN}


async def test_notes_reach_no_prompt_summary_search_or_preview():
    """A session with notes reads exactly like one that has the same messages and no notes."""
    await store_ended_turns(noted := MemoryStorage())
    exported = await dump(noted)
    lines = [json.loads(line) for line in exported.splitlines()]
    assert all(line.pop("notes") for line in lines if line["type"] == "turn")
    await load(plain := MemoryStorage(), jsonl(lines))

    async def seen_in(storage):
        model, summarizer = ScriptedModel("Fine"), ScriptedModel("Summary")
        memory = RollingSummary(model=summarizer, max_messages=2, keep_messages=2)
        agent, seen = Agent(model, recall=Recall(timeout=60)), []
        async with open_runtime(agent, storage=storage) as rt:
            for word in ("approved", "denied", "decision", "restart", "host", "index", "Monday"):
                hits = await rt.scope("acme", "u1").search(word)
                seen.append(sorted(hit.text for hit in hits))
            for name in ENDED:
                preview = await session(rt, name).preview("And then?")
                seen += [preview.messages, [(v.text, v.reason) for v in preview.verdicts]]
                await session(rt, name).send("And then?")
        async with open_runtime(Agent(model, memory=memory), storage=storage) as rt:
            for name in ENDED:
                assert await session(rt, name).summarize() == "Summary"
        return seen, model.prompts, summarizer.prompts

    assert await seen_in(noted) == await seen_in(plain)
