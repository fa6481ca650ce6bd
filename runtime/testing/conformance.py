"""One suite for every storage. It needs pytest, and runs on anyio's plugin.

Subclass `StorageConformance` under a name that begins with `Test`, and give it a fixture
`storage_url`. It touches only sessions and jobs of its own, and erases its sessions.
"""

import re
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import anyio
import pytest

from runtime.agent.agent import Agent
from runtime.assembly.handle import Runtime
from runtime.assembly.opening import open_runtime
from runtime.errors import ModelError, SessionBusyError, TurnCancelledError
from runtime.memory.kinds import RollingSummary, SlidingWindow
from runtime.memory.recall import Recall
from runtime.sessions.session import Session
from runtime.storage.base import FORMAT_VERSION, Scan, Storage, Write
from runtime.storage.ledger import Ledger
from runtime.storage.session_writes import Delete
from runtime.storage.urls import open_storage
from runtime.storage.writes import Accept, End, OnBusy
from runtime.testing.model import ScriptedModel
from runtime.testing.script import ScriptPart, Thought
from runtime.values.attachments import Attachment
from runtime.values.keys import SessionKey
from runtime.values.messages import MessagePart, PromptMessage, Role, ToolCall, TurnStatus, Usage
from runtime.values.records import Claim, Fit, NoteRecord, StoredTurn, TurnRecord, Unclaimed

_AWKWARD = "a\0b 订单 😀 \\ ' \" %s ? \u2028 "


class _World:
    """A tenant of its own, in runtimes that share the storage."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.tenant = f"conformance-{secrets.token_hex(8)}"
        self.shared = not url.startswith("memory:")
        self._keys: list[SessionKey] = []

    def key(self, name: str = "chat", user: str = "u", tenant_suffix: str = "") -> SessionKey:
        self._keys.append(SessionKey(self.tenant + tenant_suffix, user, "default", name))
        return self._keys[-1]

    @asynccontextmanager
    async def storage(self) -> AsyncIterator[Storage]:
        """Open the storage with no runtime. Afterwards, delete the sessions named by `key`."""
        async with open_storage(self.url) as storage:
            try:
                yield storage
            finally:
                await storage.commit(0, [Delete(key) for key in self._keys])

    @asynccontextmanager
    async def open(self, agent: Agent) -> AsyncIterator[tuple[Runtime, Runtime]]:
        async with open_runtime(agent, storage=self.url) as one:
            try:
                if self.shared:
                    async with open_runtime(agent, storage=self.url) as two:
                        yield one, two
                else:
                    yield one, one
            finally:
                await one.erase_tenant(self.tenant)

    def chat(self, rt: Runtime, name: str = "chat") -> Session:
        return rt.scope(self.tenant, "u").session(name)


def _questions(count: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"q{number}"} for number in range(count)]


async def _texts(chat: Session) -> list[str]:
    return [message.text for message in await chat.history()]


@dataclass(frozen=True, slots=True)
class _SetTurn(Write[None]):
    """Change the fields of a turn. One that is new begins as a suspended turn with a question."""

    number: int
    fields: Mapping[str, Any]

    def apply(self, ledger: Ledger) -> None:
        ledger.ensure_session(0)
        turn = ledger.turns.get(self.number) or ledger.add(
            TurnRecord(self.number, TurnStatus.QUEUED, 1), PromptMessage(Role.USER, "password"), 0
        )
        ledger.put(turn._replace(**self.fields))
        ledger.advance(0)


@dataclass(frozen=True, slots=True)
class _AddNoteAndReply(Write[None]):
    data: Mapping[str, Any]
    reply: PromptMessage

    def apply(self, ledger: Ledger) -> None:
        turn = ledger.note(ledger.turns[1], "started", self.data, 7)
        ledger.add(turn, self.reply, 8)


async def _set_turn(storage: Storage, key: SessionKey, number: int, **fields: Any) -> None:
    (outcome,) = await storage.commit(0, [_SetTurn(key, number, fields)])
    assert outcome.error is None


async def _stored_turns(storage: Storage, key: SessionKey) -> list[StoredTurn]:
    session = await storage.session(key)
    assert session is not None
    return await storage.turns(session.id, 1, session.last_turn)


class StorageConformance:
    pytestmark = pytest.mark.anyio

    @pytest.fixture
    def world(self, storage_url: str) -> _World:
        return _World(storage_url)

    async def test_everything_comes_back_unchanged(self, world: _World) -> None:
        def echo() -> str:
            return _AWKWARD

        big = "😀" * (1 << 18)
        step: list[ScriptPart] = [Thought(_AWKWARD), _AWKWARD, ToolCall("c1", "echo", "{}")]
        model = ScriptedModel([step, "done", ModelError(_AWKWARD, kind="quota")])
        async with world.open(Agent(model, tools=[echo])) as (one, two):
            reply = await world.chat(one).send(big, metadata={"k": _AWKWARD}, request_id="😀" * 128)
            await world.chat(one).rename(_AWKWARD)
            with pytest.raises(ModelError):
                await world.chat(one).send(_AWKWARD)
            history = await world.chat(two).history()
            assert [each.text for each in history] == [big, _AWKWARD, _AWKWARD, "done", _AWKWARD]
            assert (history[0].metadata, history[1].reasoning) == ({"k": _AWKWARD}, _AWKWARD)
            assert (history[1].tool_calls, history[2].tool_call_id) == ((step[2],), "c1")
            assert (history[4].status, history[4].error) == ("failed", _AWKWARD)
            assert await world.chat(two).send(big, request_id="😀" * 128) == reply
            assert [each.title for each in await two.scope(world.tenant, "u").sessions()] == [
                _AWKWARD
            ]
            assert await two.usage(world.tenant) == reply.usage != Usage()

    async def test_keys_are_compared_exactly(self, world: _World) -> None:
        names = ["e", "E", "é", "e\u0301", "e ", "ee", "%", "_", "ß", "ss", "😀" * 128, "😁" * 128]
        async with world.open(Agent(ScriptedModel())) as (one, two):
            for name in names:
                await one.scope(world.tenant, name, name).session(name).send(f"<{name}>")
                await world.chat(one, name).send(f"<{name}>", request_id=name)
            for name in names:
                (listed,) = await two.scope(world.tenant, name, name).sessions()
                assert listed.key == SessionKey(world.tenant, name, name, name)
                assert listed.turns == 1
                assert len(await world.chat(two, name).history()) == (4 if name in "eE" else 2)
            keys = [key async for key in two.session_keys(world.tenant)]
            assert keys == sorted(set(keys))
            assert len(keys) == 2 * len(names) - 1
            assert await two.erase_user(world.tenant, "e") == 1

    async def test_turns_from_two_runtimes_run_in_order(self, world: _World) -> None:
        model = ScriptedModel()
        async with world.open(Agent(model)) as runtimes:
            async with anyio.create_task_group() as tasks:
                for number in range(8):
                    tasks.start_soon(world.chat(runtimes[number % 2]).send, f"q{number}")
            history = await _texts(world.chat(runtimes[0]))
        assert len(history) == 16
        for index, prompt in enumerate(model.prompts):
            assert [each.text for each in prompt.messages] == history[: 2 * index + 1]

    async def test_racing_first_messages_make_each_session_and_request_once(
        self, world: _World
    ) -> None:
        model = ScriptedModel()
        async with world.open(Agent(model)) as runtimes:

            async def send(rt: Runtime, name: str) -> None:
                assert (await world.chat(rt, name).send("q", request_id="r")).turn == 1

            async with anyio.create_task_group() as tasks:
                for number in range(30):
                    tasks.start_soon(send, runtimes[0], f"c{number}")
                    tasks.start_soon(send, runtimes[1], f"c{29 - number}")
        assert len(model.prompts) == 30

    async def test_another_runtime_can_reject_interrupt_cancel_and_delete(
        self, world: _World
    ) -> None:
        stall: list[ScriptPart] = ["so", anyio.Event()]
        model = ScriptedModel(lambda prompt: stall)
        async with world.open(Agent(model)) as (one, two):
            here, there = world.chat(one), world.chat(two)
            await anext((await here.start("q1")).text())
            with pytest.raises(SessionBusyError):
                await there.send("no", on_busy="reject")
            await anext((await there.start("q2", on_busy="interrupt")).text())
            await (await here.turn(2)).cancel()
            assert await _texts(here) == ["q1", "so", "q2", "so"]
            turn = await here.start("q3")
            assert await there.delete()
            with pytest.raises(TurnCancelledError, match="deleted"):
                await turn.result()
            await there.append(_questions(1))
            await anext((await here.start("q4")).text())
            assert [each.text for each in model.prompts[-1].messages] == ["q0\n\nq4"]
            await here.delete()

    async def test_a_cached_turn_is_not_used_after_another_runtime_retried_it(
        self, world: _World
    ) -> None:
        model = ScriptedModel([["half", ModelError("down", kind="timeout")], "a1", "a2"])
        async with world.open(Agent(model)) as (one, two):
            with pytest.raises(ModelError):
                await world.chat(one).send("q1", request_id="r")
            await world.chat(two).send("q1", request_id="r")
            await world.chat(one).send("q2")
        assert [each.text for each in model.prompts[-1].messages] == ["q1", "a1", "q2"]

    async def test_long_histories_are_paged_cut_and_summarized(self, world: _World) -> None:
        writer, model = ScriptedModel(_AWKWARD), ScriptedModel("a")
        memory = RollingSummary(model=writer, piece_chars=10**6)
        async with world.open(Agent(model, memory=memory)) as (one, two):
            await world.chat(one).append(_questions(1200))
            assert await _texts(world.chat(two)) == [f"q{number}" for number in range(1200)]
            assert [each.turn for each in await world.chat(two).history(2, 1001)] == [999, 1000]
            assert await world.chat(one).summarize() == _AWKWARD.strip()
            await world.chat(two).send("next")
            preview = await world.chat(one).preview("last")
            assert preview.messages[0] == model.prompts[0].messages[0]
            assert preview.verdicts[0].reason == "summary"

    async def test_recall_never_leaves_its_reach(self, world: _World) -> None:
        model = ScriptedModel([ModelError("down", kind="timeout")])
        agent = Agent(model, memory=SlidingWindow(1), recall=Recall(reach="scope", timeout=60))
        async with world.open(agent) as (one, two):
            places = {
                "own": world.chat(one),
                "sibling": world.chat(one, "other"),
                "deleted": world.chat(one, "deleted"),
                "source": one.scope(world.tenant, "u", "app").session("chat"),
                "user": one.scope(world.tenant, "U").session("chat"),
                "tenant": one.scope(world.tenant.upper(), "u").session("chat"),
            }
            with pytest.raises(ModelError):
                await places["own"].send("The password is failed")
            for name, chat in places.items():
                await chat.append([{"role": "user", "content": f"The password is {name}"}])

            async def recalled(recall: Recall) -> list[str]:
                preview = await world.chat(two).preview(
                    "Passwords?", agent=replace(agent, recall=recall)
                )
                return sorted(re.findall(r"password is (\w+)", preview.messages[-1].text))

            assert agent.recall is not None
            assert await recalled(agent.recall) == ["deleted", "own", "sibling"]
            await places["deleted"].delete()
            assert await recalled(agent.recall) == ["own", "sibling"]
            assert await recalled(Recall(timeout=60)) == ["own"]
            await places["tenant"].delete()

    async def test_scans_find_idle_sessions_and_those_behind(self, world: _World) -> None:
        async with world.open(Agent(ScriptedModel())) as (rt, _):
            for name in "abc":
                await world.chat(rt, name).append(_questions(30))
            await world.chat(rt, "b").send("cut")
            storage, owner = rt._services.storage, (world.tenant,)
            first, second, _ = await storage.scan(Scan(owner))
            for scan, names in (
                (Scan(owner, behind=True), "b"),
                (Scan(owner, idle_before=second.updated_at), "ac"),
                (Scan(owner, after=first.key, limit=1), "b"),
                (Scan(owner, after_tenant=world.tenant), ""),
                (Scan(owner, after_tenant=world.tenant[:-1], behind=True), "b"),
            ):
                assert [each.key.conversation for each in await storage.scan(scan)] == list(names)
            recent = await rt.scope(world.tenant, "u").sessions(limit=2, offset=1)
            assert [each.conversation for each in recent] == ["c", "a"]

    async def test_only_the_run_that_claims_a_turn_can_end_it(self, world: _World) -> None:
        key = SessionKey(world.tenant, "u", "s", "c")
        owner, other = secrets.randbits(63), secrets.randbits(63)
        claim, question = Claim(owner, 1), PromptMessage(Role.USER, "q")
        async with open_storage(world.url) as storage:
            long_ago = (await storage.beat(owner)).at - 3600
            await storage.commit(
                owner, [Accept(key, claim, question, None, None, OnBusy.QUEUE, 9, (), claim.run, 0)]
            )
            assert await storage.claims_of(owner) == [(key, claim)]
            assert (key, claim) not in await storage.claims_of_silent(long_ago)
            await storage.retire(owner)
            assert (key, claim) in await storage.claims_of_silent(long_ago)

            await storage.beat(owner)
            await storage.commit(other, [End(key, claim, TurnStatus.INTERRUPTED, 0)])
            assert [await storage.take_notices(owner) for _ in range(2)] == [{key}, set()]
            late = End(key, claim, TurnStatus.COMPLETED, 0, PromptMessage(Role.ASSISTANT, "late"))
            (outcome,) = await storage.commit(owner, [late])
            assert outcome.result is None
            assert outcome.session is not None
            (turn,) = await storage.turns(outcome.session.id, 1, 9)
            assert (turn.record.status, len(turn.rows)) == ("interrupted", 1)

            await storage.commit(owner, [Delete(key)])
            assert await storage.turns(outcome.session.id, 1, 9) == []
            assert await storage.claims_of(owner) == []
            await storage.retire(owner)

    async def test_a_beat_shows_the_silences_that_processes_declared(self, world: _World) -> None:
        one, two = secrets.randbits(63), secrets.randbits(63)
        async with open_storage(world.url) as storage:
            await storage.beat(one, 0.75)
            beat = await storage.beat(two, 86_400.5)
            await storage.retire(one)
            await storage.retire(two)
        assert (beat.shortest_silence, beat.longest_silence) == (0.75, 86_400.5)

    async def test_a_job_has_one_process_at_a_time_and_each_tick_once(self, world: _World) -> None:
        name, one, two = world.tenant, secrets.randbits(63), secrets.randbits(63)
        tick = 1_800_000_000.25
        async with open_storage(world.url) as storage:
            await storage.beat(one)
            assert await storage.last_tick(name) is None
            assert await storage.take_lease(name, one, tick)
            await storage.release_lease(name, two)
            assert not await storage.take_lease(name, two, tick + 1)
            await storage.release_lease(name, one)
            assert not await storage.take_lease(name, two, tick)
            assert await storage.take_lease(name, one)
            await storage.retire(one)
            assert await storage.take_lease(name, two, tick + 1)
            assert await storage.last_tick(name) == tick + 1

    async def test_each_process_is_forgotten_after_the_silence_that_it_declared(
        self, world: _World
    ) -> None:
        brief, patient = Claim(secrets.randbits(63), 1), Claim(secrets.randbits(63), 1)
        async with world.storage() as storage:
            await storage.beat(brief.process, 3600)
            first = await storage.beat(brief.process, 0.25)
            last = await storage.beat(patient.process, 3600)
            assert first.at <= last.at
            assert 1 <= last.oldest_version <= FORMAT_VERSION
            await _set_turn(storage, world.key("a"), 1, claim=brief)
            await _set_turn(storage, world.key("b"), 1, claim=patient)
            # Only a moment ahead, since the database may have other processes that are alive.
            for now, expected in ((first.at + 0.2, set()), (first.at + 0.3, {brief})):
                silent = {claim for _, claim in await storage.claims_of_silent(now)}
                assert silent & {brief, patient} == expected
            await storage.retire(patient.process)

    async def test_a_turn_keeps_what_it_needs_to_resume_until_that_is_cleared(
        self, world: _World
    ) -> None:
        key = world.key()
        plain = TurnRecord(1, TurnStatus.QUEUED, attempt=1, size=1)
        full = plain._replace(
            resume="😀" * 128,
            options=_AWKWARD + "\n",
            deaths=2,
            wake_at=2**52,
            fit=Fit("m", 3, 900, 2),
        )
        async with world.storage() as storage:
            for record in (full, full._replace(status=TurnStatus.WAITING, wake_at=0), plain):
                await storage.commit(0, [_SetTurn(key, 1, record._asdict())])
                assert [turn.record for turn in await _stored_turns(storage, key)] == [record]
                (outcome,) = await storage.commit(0, [_SetTurn(key, 1, {})])
                assert outcome.open_turns == [record]

    async def test_a_turn_without_a_claim_holds_back_the_turns_after_it(
        self, world: _World
    ) -> None:
        key, process = world.key(), secrets.randbits(63)
        async with world.storage() as storage:

            async def state() -> tuple[int, list[str]]:
                session = await storage.session(key)
                assert session is not None
                turns = await _stored_turns(storage, key)
                return session.head, [turn.record.status for turn in turns]

            await storage.beat(process)
            await _set_turn(storage, key, 1)
            await _set_turn(storage, key, 2, claim=Claim(process, 2))
            assert await state() == (1, ["queued", "queued"])
            assert await storage.claims_of(process) == [(key, Claim(process, 2))]
            await _set_turn(storage, key, 1, claim=Claim(process, 1))
            assert await state() == (1, ["running", "queued"])
            await _set_turn(storage, key, 1, claim=None, status=TurnStatus.WAITING)
            assert await state() == (1, ["waiting", "queued"])
            (retention,) = await storage.commit(0, [Delete(key, idle_before=1)])
            assert retention.result is False
            await _set_turn(storage, key, 1, status=TurnStatus.CANCELLED)
            assert await state() == (2, ["cancelled", "running"])
            await storage.retire(process)

    async def test_the_unclaimed_index_follows_the_first_open_turn(self, world: _World) -> None:
        key, queue, claim = world.key(), world.tenant, Claim(secrets.randbits(63), 1)
        async with world.storage() as storage:

            async def entries() -> list[Unclaimed]:
                found = [
                    *await storage.unclaimed(queue),
                    *await storage.unclaimed("", (world.tenant,)),
                ]
                overdue = [each for each in await storage.overdue(9, 100) if each.key == key]
                assert overdue == [each for each in found if each.wake_at is not None]
                return found

            await _set_turn(storage, key, 1, claim=claim, resume=queue)
            await _set_turn(storage, key, 2, resume=queue, deaths=1)
            assert await entries() == []
            session = await storage.session(key)
            assert session is not None
            await _set_turn(storage, key, 1, claim=None, status=TurnStatus.WAITING, wake_at=5)
            assert await entries() == [Unclaimed(key, session.id, 1, "", 5, 0)]
            await _set_turn(storage, key, 1, status=TurnStatus.COMPLETED)
            assert await entries() == [Unclaimed(key, session.id, 2, queue, None, 1)]
            await _set_turn(storage, key, 2, claim=claim)
            assert await entries() == []
            await _set_turn(storage, key, 2, claim=None, status=TurnStatus.QUEUED, resume=None)
            assert await entries() == [Unclaimed(key, session.id, 2, "", None, 1)]

            await storage.commit(0, [Delete(key), _SetTurn(key, 1, {"wake_at": 9})])
            (namesake,) = await entries()
            assert (namesake.number, namesake.wake_at) == (1, 9)
            assert namesake.session_id != session.id
            await storage.commit(0, [Delete(key)])
            assert await entries() == []

    async def test_unclaimed_turns_are_paged_by_key_and_by_tenant(self, world: _World) -> None:
        queue = world.tenant
        a, b, c, d, e = keys = [
            world.key("c"),
            world.key("c "),
            world.key("c", "😀"),
            world.key("c", tenant_suffix=" "),
            world.key("c", tenant_suffix="é"),
        ]
        async with world.storage() as storage:

            async def listed(**arguments: Any) -> list[SessionKey]:
                return [each.key for each in await storage.unclaimed(queue, **arguments)]

            await storage.commit(0, [_SetTurn(key, 1, {"resume": queue}) for key in keys[::-1]])
            await _set_turn(storage, world.key("other"), 1, resume=queue + " ")
            assert await listed() == keys
            assert await listed(after=a, limit=2) == [b, c]
            assert await listed(owner=(a.tenant,)) == [a, b, c]
            assert await listed(owner=(a.tenant, "u"), after=a) == [b]
            assert await listed(owner=(d.tenant,), after=a) == [d]
            assert await listed(after_tenant=a.tenant) == [d, e]
            assert await listed(after_tenant=a.tenant, after=d) == [e]
            assert await listed(after_tenant=d.tenant, after=a) == [e]
            assert await listed(after_tenant=d.tenant, owner=(a.tenant,)) == []

    async def test_overdue_turns_come_earliest_first(self, world: _World) -> None:
        async with world.storage() as storage:
            # Times in 1970, so that they come before those of any real turn in the database.
            for name, wake_at in (("a", 30), ("b", 10), ("c", None), ("d", 20), ("e", 31)):
                await _set_turn(storage, world.key(name), 1, wake_at=wake_at, resume=name)
            for now, limit, names in ((30, 9, "bda"), (30, 2, "bd"), (9, 9, "")):
                found = await storage.overdue(now, limit)
                assert [each.key.conversation for each in found] == list(names)

    async def test_notes_and_unknown_parts_are_kept_and_notes_are_never_shown(
        self, world: _World
    ) -> None:
        data = {"call": _AWKWARD, "password": [1.5, None]}
        reply = PromptMessage(Role.ASSISTANT, "a", parts=(MessagePart("hologram", data),))
        model = ScriptedModel()
        async with world.open(Agent(model)) as (one, two):
            key, storage = world.key(), one._services.storage
            ended = {"status": TurnStatus.COMPLETED}
            await storage.commit(0, [_SetTurn(key, 1, ended), _AddNoteAndReply(key, data, reply)])
            (turn,) = await _stored_turns(storage, key)
            assert turn.notes == [NoteRecord(1, 1, 1, 7, "started", data)]
            assert ([row.seq for row in turn.messages], turn.record.size) == ([0, 2], 3)
            assert await _texts(world.chat(two)) == ["password", "a"]
            for question in ("read from storage", "read from the cache"):
                await world.chat(two).send(question)
                assert model.prompts[-1].messages[:2] == (turn.messages[0].content, reply)

            session = await storage.session(key)
            assert session is not None
            await world.chat(two).delete()
            assert await storage.turns(session.id, 1, 9) == []

    async def test_attachments_are_kept_whole_and_go_with_their_session(
        self, world: _World
    ) -> None:
        # The large one takes a bulk commit, and several rows of an SQL table.
        small, large = (
            Attachment(b"%PDF-" + bytes(range(256)) + secrets.token_bytes(size), "application/pdf")
            for size in (0, 2_500_000)
        )
        model = ScriptedModel("ok")
        async with world.open(Agent(model)) as (one, two):
            await world.chat(one).send("", attachments=[small, large])
            await world.chat(two).append(_questions(1), attachments=[large, large])
            await world.chat(two, "other").send("", attachments=[small])
            await world.chat(two).send("again", attachments=[small])
            assert model.prompts[-1].attachments == {small.id: small.data, large.id: large.data}
            assert await world.chat(two).attachment(large.id) == large

            storage = one._services.storage
            session = await storage.session(world.key())
            assert session is not None
            await world.chat(one).delete()
            assert [await storage.blob(session.id, a.id) for a in (small, large)] == [None, None]
            assert await world.chat(one, "other").attachment(small.id) == small
