from dataclasses import dataclass

import anyio
import pytest

from runtime import Agent, ConflictError, Role, SessionKey, open_runtime
from runtime.errors import ErrorKind
from runtime.memory.message_lists import parse_messages
from runtime.storage.base import Write
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.restore import RestoreMarks
from runtime.storage.session_writes import Append, Delete, Rename
from runtime.storage.urls import open_storage
from runtime.storage.writes import End
from runtime.testing import ScriptedModel
from runtime.transfer.documents import BadLineError
from runtime.transfer.snapshots import take_snapshot
from runtime.values.messages import PromptMessage, ToolCall, TurnStatus, Usage
from runtime.values.records import Claim, Failure, Marks, Summary, TurnRecord
from tests.kit import dialogue, session, texts
from tests.transfer.kit import SAVED_AS, dump, load

pytestmark = pytest.mark.anyio

KEY = SessionKey("acme", "u1", "default", "chat")
OTHER = SessionKey("globex", "用户", "web", "other")
NOTE_PAST_THE_END = b'{"seq":3,"kind":"started","created_at":"2026-01-01T00:00:00Z"}'


def append(messages, key=KEY):
    return Append(key, parse_messages(messages, 1000), 1_700_000_000_000_001)


@dataclass(frozen=True)
class Ask(Write):
    """Open a turn, or adopt the last one if it is a saved question."""

    run: int
    text: str
    request_id: str | None

    def apply(self, ledger):
        number, turn = ledger.ensure_session(2000).last_turn, ledger.last_turn()
        if turn and not turn.attempt and turn.fingerprint:
            turn = turn._replace(metadata='{"ip":"x"}')
        else:
            turn = TurnRecord(number + 1, TurnStatus.QUEUED, 1)
            turn = ledger.add(turn, PromptMessage(Role.USER, self.text), 2000)
        turn = turn._replace(claim=Claim(1, self.run), request_id=self.request_id)
        ledger.put(turn._replace(status=TurnStatus.QUEUED, attempt=1))
        ledger.advance(2000)


def ask(run, text="Why?", request_id=None):
    return Ask(KEY, run, text, request_id)


def answer(run):
    return End(KEY, Claim(1, run), TurnStatus.COMPLETED, 3000, PromptMessage(Role.ASSISTANT, "So."))


async def holding(*writes):
    storage = MemoryStorage()
    assert not any(outcome.error for outcome in await storage.commit(1, writes))
    return storage


async def everything():
    call = ToolCall("c1", "find", '{"a": 1}')
    reply = PromptMessage(Role.ASSISTANT, "", (call,), reasoning="Hm", opaque={"sig": [1.5, None]})
    result = PromptMessage(Role.TOOL, "no", tool_call_id="c1", is_error=True)
    refusal = Failure("Refused", ErrorKind.CONTENT_FILTER, True)
    return await holding(
        append([*dialogue(3), {"role": "user", "content": "Why?", "metadata": {"k": "值"}}]),
        ask(1),
        End(KEY, Claim(1, 1), TurnStatus.COMPLETED, 5, reply, Usage(9, 4, 2), "tool_calls"),
        ask(2, "a\u2028b\x00\x9b\r\n😀", "r1"),
        End(KEY, Claim(1, 2), TurnStatus.FAILED, 7, result, failure=refusal),
        ask(3),
        Rename(KEY, "A title"),
        RestoreMarks(KEY, Marks(2, Summary(1, "first"), Summary(2, "second"))),
        append([{"role": "user", "content": "Saved"}], OTHER),
    )


async def test_every_field_survives_and_a_second_export_is_the_same(storage):
    source = await everything()
    async with open_storage(storage) as target:
        data = await dump(source)
        assert await load(target, data) == ["new", "new"]
        assert await load(target, data) == await load(source, data) == ["unchanged"] * 2
        assert await dump(target) == data
        for key in (KEY, OTHER):
            was, now = await take_snapshot(source, key), await take_snapshot(target, key)
            assert (now.marks, now.turns) == (was.marks, was.turns)
            assert now.session._replace(id=0, revision=0) == was.session._replace(id=0, revision=0)
        assert await target.claims_of(1) == []
        assert len(data.decode().splitlines()) == 11
        assert b'"interrupted"' in data


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
async def test_how_an_export_was_saved_changes_nothing(save):
    data, target = await dump(await everything()), MemoryStorage()
    await load(target, save(data))
    assert await dump(target) == data


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([append(dialogue(1))], [append(dialogue(2, 2)), Rename(KEY, "New")]),
        ([append(dialogue(1)[:1])], [append(dialogue(2)[1:])]),
        ([append(dialogue(1)[:1])], [ask(1, "q1"), answer(1)]),
        ([ask(1)], [answer(1), ask(2)]),
        ([append(dialogue(3))], [RestoreMarks(KEY, Marks(2, None, Summary(2, "s")))]),
    ],
    ids=["turns", "answered", "adopted", "was_open", "summary"],
)
async def test_a_later_export_adds_what_is_new_and_an_earlier_one_nothing(before, after, storage):
    source = await holding(*before)
    async with open_storage(storage) as target:
        await load(target, earlier := await dump(source))
        await source.commit(1, after)
        assert await load(target, later := await dump(source)) == ["updated"]
        assert await load(target, earlier) == ["unchanged"]
        assert await dump(target) == later


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        ([append(dialogue(1) + dialogue(1, 9))], [append(dialogue(3))], "turn 2 differs"),
        ([ask(1)], [ask(1), answer(1)], "in use"),
    ],
)
async def test_a_session_that_diverged_or_is_in_use_is_left_alone(ours, theirs, cause):
    target = await holding(*ours)
    before = await dump(target)
    with pytest.raises(ConflictError, match=cause):
        await load(target, await dump(await holding(*theirs)))
    assert await dump(target) == before


async def test_a_runtime_that_holds_the_session_sees_what_an_import_added():
    source, target = await holding(append(dialogue(1)[:1])), MemoryStorage()
    await load(target, await dump(source))
    await source.commit(1, [append(dialogue(2)[1:])])
    model = ScriptedModel()
    async with open_runtime(Agent(model), storage=target) as rt:
        await session(rt).preview("Anything?")
        await load(target, await dump(source))
        with anyio.fail_after(10):
            await session(rt).send("q3")
    assert texts(model.prompts[0]) == ["q1", "a1", "q2", "a2", "q3"]


@pytest.mark.parametrize("write", [answer(1), Delete(KEY)], ids=["ended", "deleted"])
async def test_a_session_that_changes_during_an_export_is_given_as_of_one_moment(write):
    source = await holding(append(dialogue(2)), ask(1))
    read, pending = source.turns, [write, Rename(KEY, "Later")]

    async def turns(*args):
        await source.commit(1, pending)
        pending.clear()
        return await read(*args)

    source.turns = turns
    assert await dump(source) == await dump(source)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"version":2', b'"version":3', "line 1: .*Upgrade"),
        (b'"version":2', b'"version":"2"', "line 1: version must be an integer"),
        (b'"tenant":"acme"', b'"tenant":""', "line 2: tenant is empty"),
        (b'"cut":2', b'"cut":99', "line 2: The cut"),
        (b'"text":"a2"', b'"text":2', r"line 4: messages\.1\.text"),
        (b'"text":"a2"', b'"text":"a2","colour":1', "line 4: .*colour"),
        (b'"text":"a2"', b'"text":"\xe9"', "line 4: It is not UTF-8"),
        (b'"text":"a2"', b'"text":a2', "line 4: It is not JSON"),
        (b'"number":3', b'"number":4', "line 5: Turn 3 must"),
        (b'"number":6', b'"request_id":"r1","number":6', "line 8: .*request_id"),
        (b'"interrupted"', b'"running"', "line 8: status"),
        (b'"interrupted"', b'"waiting"', "line 8: status"),
        (b'"text":"a2"', b'"text":"a2","parts":[{}]', "line 4: A part's type"),
        (b'"number":3', b'"number":3,"notes":[%b]' % NOTE_PAST_THE_END, "line 5: Each note"),
        (b'"turns":6', b'"turns":7', "line 9: Turn 7 of 7 is missing"),
    ],
)
async def test_a_bad_line_is_named_and_leaves_no_half_session(old, new, message):
    data, target = await dump(await everything()), MemoryStorage()
    with pytest.raises(BadLineError, match=message):
        await load(target, data.replace(old, new))
    assert await target.session(KEY) is None


@pytest.mark.parametrize(
    ("damage", "message", "has_other"),
    [
        (lambda lines: lines[:8], "line 1: .*no closing line", False),
        (lambda lines: lines[:8] + lines, "line 1: .*no closing line", True),
        (lambda lines: lines + lines[:8], "line 12: .*no closing line", True),
        (lambda lines: lines[:8] + lines[-1:], "line 9: .*counts 2 .* holds 1", False),
    ],
)
async def test_missing_sessions_are_reported_once_the_rest_is_in(damage, message, has_other):
    data, target = await dump(await everything()), MemoryStorage()
    with pytest.raises(BadLineError, match=message):
        await load(target, b"".join(damage(data.splitlines(keepends=True))))
    assert await target.session(KEY)
    assert bool(await target.session(OTHER)) == has_other
    assert len(await load(target, data + data)) == 4
