"""Read whole sessions from a storage that others may be writing to."""

from collections.abc import AsyncGenerator
from typing import NamedTuple

from runtime.storage.base import DamagedError, Scan, Storage, damaged
from runtime.storage.fair_reads import is_whole
from runtime.values.keys import SessionKey
from runtime.values.messages import TurnStatus
from runtime.values.records import Marks, SessionRecord, StoredTurn

_PAGE = 1000
_TRIES = 5


class Snapshot(NamedTuple):
    """A session as it is exported: no turn in it is open, or could be adopted."""

    session: SessionRecord
    marks: Marks
    turns: list[StoredTurn]


async def scan_all(storage: Storage, owner: tuple[str, ...]) -> AsyncGenerator[SessionRecord, None]:
    scan = Scan(owner)
    while page := await storage.scan(scan):
        for session in page:
            yield session
        scan = scan._replace(after=page[-1].key)


async def take_snapshot(storage: Storage, key: SessionKey) -> Snapshot | None:
    """Return None if there is no such session, or it is deleted meanwhile."""
    try:
        return await _take_snapshot(storage, key)
    except DamagedError:
        raise damaged(key, "some of its rows are missing or cannot be read") from None


async def _take_snapshot(storage: Storage, key: SessionKey) -> Snapshot | None:
    after = await storage.session(key)
    # Only the marks and the turns from `head` on can change, so only they are read again.
    for _ in range(_TRIES):
        if (session := after) is None:
            return None
        marks = await storage.marks(session.id)
        tail = await storage.turns(session.id, session.head, session.last_turn)
        if (after := await storage.session(key)) == session:
            break
    else:
        # The session changed during every try, so its marks may be past the turns that we read.
        assert session is not None
        if max(marks.cut, marks.latest.through if marks.latest else 0) >= session.last_turn:
            marks = Marks(effects=marks.effects)
        if after and after.replaced != session.replaced:
            marks = Marks()
    assert session is not None
    turns: list[StoredTurn] = []
    for first in range(1, session.head, _PAGE):
        turns += await storage.turns(session.id, first, min(first + _PAGE, session.head) - 1)
    turns = [_as_exported(turn) for turn in (*turns, *tail)]
    if is_whole(turns, 1, session.last_turn):
        return Snapshot(session, marks, turns)
    if (after := await storage.session(key)) and after.id == session.id:
        raise DamagedError
    return None


def _as_exported(turn: StoredTurn) -> StoredTurn:
    """Leave out whatever lets a turn run, so that its tools cannot run in two copies."""
    record = turn.record._replace(resume=None, options=None, deaths=0, wake_at=None, adopter=None)
    record = record._replace(burst_at=None, awaits_user=False)
    if record.status.is_open:
        record = record._replace(status=TurnStatus.INTERRUPTED, claim=None, cancel_requested=False)
        record = record._replace(merged_into=None)
    return StoredTurn(record, turn.rows)
