"""Random records come back unchanged from every storage, and from an export."""

from dataclasses import fields
from random import Random

import pytest

from runtime import PromptMessage, Role, SessionKey, TurnStatus, Usage
from runtime.errors import ErrorKind
from runtime.model import MessagePart, ToolCall
from runtime.storage.encoding import encode_turn
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.restore import RestoreTurns
from runtime.storage.urls import open_storage
from runtime.transfer.snapshots import take_snapshot
from runtime.values.records import (
    Claim,
    Failure,
    Fit,
    MessageRecord,
    NoteRecord,
    StoredTurn,
    TurnRecord,
)
from tests.transfer.kit import dump, load

pytestmark = pytest.mark.anyio
KEY = SessionKey("acme", "u1", "default", "chat")


@pytest.fixture
def anyio_backend():
    return "asyncio"


def text(random):
    return "".join(random.choices("a \0\n\"'\\%é订😀\u2028", k=random.randrange(6)))


def mapping(random, depth=2):
    values = [None, True, -(2**62), 1.5, text(random), [text(random), 0]]
    values += [mapping(random, depth - 1)] if depth else []
    return {text(random): random.choice(values) for _ in range(random.randrange(3))}


def some_of(random, values):
    return {name: value for name, value in values.items() if random.random() < 0.5}


def message(random):
    several = range(random.randint(1, 3))
    optional = {
        "tool_calls": tuple(ToolCall(text(random), text(random), text(random)) for _ in several),
        "tool_call_id": text(random),
        "is_error": True,
        "reasoning": text(random),
        "opaque": mapping(random),
        "author": f"a{text(random)}",
        "parts": tuple(MessagePart(text(random), mapping(random)) for _ in several),
    }
    # A new field fails here until it is generated too.
    assert {"role", "text", *optional} == {each.name for each in fields(PromptMessage)}
    return PromptMessage(random.choice(list(Role)), text(random), **some_of(random, optional))


def row(random, number, seq):
    place = number, seq, random.randrange(3), random.randrange(2**52)
    if seq and random.random() < 0.3:
        return NoteRecord(*place, text(random), mapping(random))
    return MessageRecord(*place, message(random), random.choice([None, '{"k":1}']))


def turn(random, number):
    optional = {
        "attempt": random.randrange(3),
        "cancel_requested": True,
        "request_id": f"{number}{text(random)}",
        "fingerprint": random.randbytes(16),
        "refused": True,
        "finish_reason": text(random),
        "failure": Failure(text(random), random.choice([None, *ErrorKind]), True),
        "usage": Usage(*(random.randrange(2**40) for _ in range(3))),
        "metadata": '{"k":1}',
        "resume": text(random),
        "options": text(random),
        "deaths": random.randrange(4),
        "wake_at": random.choice([0, random.randrange(2**52)]),
        "adopter": random.getrandbits(63),
        "burst_at": random.randrange(2**52),
        "merged_into": number + 1,
        "awaits_user": True,
        "replaces": number - 1 or None,
        "fit": Fit(
            "0a1b2c3d", random.randrange(9), random.choice([None, 900]), random.randrange(9)
        ),
    }
    assert {"number", "status", "size", "claim", *optional} == set(TurnRecord._fields)
    # The first turn waits, so that storing the others starts none of them.
    status = random.choice(list(TurnStatus)) if number > 1 else TurnStatus.WAITING
    is_claimed = status == "running" or (status == "queued" and random.random() < 0.5)
    optional = some_of(random, optional)
    if not status.is_open:
        optional.pop("cancel_requested", None)
        optional["merged_into"] = number + 1 if status == "merged" else None
    rows = tuple(row(random, number, seq) for seq in range(random.randint(1, 4)))
    claim = Claim(random.getrandbits(63), number) if is_claimed else None
    return StoredTurn(TurnRecord(number, status, size=len(rows), claim=claim, **optional), rows)


async def store_random_turns(storage):
    random = Random(12)
    turns = [turn(random, number) for number in range(1, 201)]
    (outcome,) = await storage.commit(1, [RestoreTurns(KEY, turns, 0, 0, Usage())])
    return outcome.session.id, turns


async def test_every_field_of_a_turn_and_its_rows_is_stored(database):
    async with open_storage(database) as storage:
        session_id, turns = await store_random_turns(storage)
        assert await storage.turns(session_id, 1, len(turns)) == turns


async def test_an_export_keeps_every_row_and_nothing_that_would_let_a_turn_run():
    source, copy = MemoryStorage(), MemoryStorage()
    _, turns = await store_random_turns(source)
    data = await dump(source)
    assert await load(copy, data) == ["new"]
    assert await load(source, data) == ["unchanged"]
    assert await dump(copy) == data
    session = (await take_snapshot(copy, KEY)).session
    cleared = {"claim": None, "resume": None, "options": None, "deaths": 0, "wake_at": None}
    cleared |= {"adopter": None, "burst_at": None, "awaits_user": False}
    for before, after in zip(turns, await copy.turns(session.id, 1, len(turns)), strict=True):
        status = TurnStatus.INTERRUPTED if before.record.status.is_open else before.record.status
        record = before.record._replace(status=status, cancel_requested=False, **cleared)
        record = record if status == "merged" else record._replace(merged_into=None)
        assert after == (record, before.rows)


def test_a_queued_turn_without_a_claim_is_stored_as_suspended():
    assert encode_turn(TurnRecord(1, TurnStatus.QUEUED))["status"] == "suspended"
    assert encode_turn(TurnRecord(1, TurnStatus.QUEUED, claim=Claim(1, 1)))["status"] == "queued"
