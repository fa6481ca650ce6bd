"""Records as Redis values, and a ledger's changes as commands.

Format 1 stored each row as a JSON array, and its processes need exactly those arrays. So a turn's
later fields go into a JSON object in a sibling hash field, which format 1 never touches. A
session has later fields only once no such process is left, so they follow its array on a new line.
"""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from runtime.storage.base import MAX_COMMIT_BYTES, ROW_BYTES
from runtime.storage.encoding import (
    UNDECODABLE,
    Row,
    decode_message,
    decode_session,
    decode_turn,
    decode_unclaimed,
    encode_message,
    encode_session,
    encode_turn,
    encode_unclaimed,
    to_path,
)
from runtime.storage.ledger import Ledger
from runtime.storage.news import news_of
from runtime.storage.redis.connection import PREFIX, Value
from runtime.values.keys import SessionKey
from runtime.values.records import MessageRecord, NoteRecord, SessionRecord, TurnRecord, Unclaimed

Command = Sequence[Value]

_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=bytes.hex).encode


class _Array:
    """The layout of one of format 1's arrays. It can never change."""

    def __init__(self, names: str) -> None:
        self._names = names.split()
        self._known = frozenset(self._names)
        self._values = itemgetter(*self._names)

    def dump(self, row: Row) -> str:
        return _encode_json(self._values(row))

    def load(self, value: bytes) -> dict[str, Any]:
        """`value` is the array, followed on a second line by the later fields, if any."""
        array, _, later_fields = value.partition(b"\n")
        row = dict(zip(self._names, json.loads(array), strict=True))
        return row | json.loads(later_fields) if later_fields else row

    def later_fields(self, row: Row) -> Row:
        """The fields that have a value, and no place in the array."""
        return {name: row[name] for name in row.keys() - self._known if row[name] is not None}


_USAGE = "input_tokens output_tokens cached_tokens"
_SESSION = _Array(
    "id path created_at updated_at title last_turn head revision cut summary_in_use "
    f"latest_summary {_USAGE}"
)
_TURN = _Array(
    "number status attempt size process run cancel_requested request_id fingerprint refused "
    f"finish_reason failure {_USAGE} metadata"
)
_MESSAGE = _Array("turn seq attempt created_at role text parts metadata")


def read_session(value: bytes) -> SessionRecord:
    return decode_session(_SESSION.load(value.split(b" ", 4)[4]))


def read_version(value: bytes) -> bytes:
    return re.split(rb"\s", value, maxsplit=1)[0]


def read_session_or_stub(key: SessionKey, value: bytes) -> SessionRecord:
    """A row that cannot be decoded gives a record with no turns, so that it can be deleted."""
    try:
        return read_session(value)
    except UNDECODABLE:
        heading = re.match(rb"\S+ (\d+) ", value)
        return SessionRecord(int(heading[1]) if heading else 0, key, 0, 0)


def read_ledger(key: SessionKey, values: Sequence[bytes]) -> Ledger:
    """`values` are the session's and its turns', or none if there is no such session."""
    if not values:
        return Ledger(key, None, ())
    try:
        return Ledger(key, read_session(values[0]), map(read_turn, values[1:]))
    except UNDECODABLE:
        return Ledger.of_damaged(read_session_or_stub(key, values[0]))


def read_turn(value: bytes) -> TurnRecord:
    row = _TURN.load(value)
    row["fingerprint"] = row["fingerprint"] and bytes.fromhex(row["fingerprint"])
    return decode_turn(row)


def read_message(value: bytes) -> MessageRecord | NoteRecord:
    return decode_message(_MESSAGE.load(value))


def read_unclaimed(value: bytes) -> Unclaimed:
    return decode_unclaimed(json.loads(value))


def commands(ledger: Ledger, process: int) -> Iterator[Command]:
    """Yield the commands that save the ledger. There are none if it did not change."""
    path, session = to_path(ledger.key), ledger.session
    if ledger.counts:
        yield "COUNT", ledger.counts.number, _encode_json(ledger.counts.counts)
    if session is not None:
        for mark, vectors, afresh in ledger.vectors:
            name = f"{PREFIX}vectors:{session.id}"
            if afresh:
                yield "UNLINK", name
            yield "HSET", name, "mark", _encode_json(mark)
            for digest, vector in vectors.items():
                yield "HSET", name, f"{mark.model}.{digest}", vector
    if ledger.dropped_damaged:
        yield "UNLIST", path
    elif session is ledger.loaded and not ledger.changed:
        return
    claims = {turn.claim for turn in ledger.open_turns() if turn.claim}
    for claim in ledger.loaded_claims - claims:
        yield "HDEL", f"{PREFIX}claims:{claim.process}", claim.run
    for claim in claims - ledger.loaded_claims:
        yield "HSET", f"{PREFIX}claims:{claim.process}", claim.run, path
        yield "SADD", f"{PREFIX}owners", claim.process
    for other in ledger.to_notify(process):
        yield "SADD", f"{PREFIX}notices:{other}", path
    for kind in news_of(ledger):
        yield "NEWS", path, kind.value
    yield from _unclaimed_commands(ledger, path)
    if (entries := ledger.reminder_change()) is not None:
        yield "REMIND", path, *(word for queue in entries for word in (queue, str(entries[queue])))
    if ledger.dropped:
        yield (
            "UNLINK",
            f"{PREFIX}session:{ledger.dropped.id}",
            f"{PREFIX}vectors:{ledger.dropped.id}",
        )
        yield "HDEL", f"{PREFIX}sessions", path
        yield "ZREM", f"{PREFIX}paths", path
        yield "ZREM", f"{PREFIX}behind", path
    if session is not None:
        yield from _session_commands(ledger, session, path)


def stage(
    saving: Iterable[Command], session_id: int, staged: str
) -> tuple[list[list[Value]], list[Command]]:
    """Take the session's own fields out of the commands, to be put in the hash `staged` first.

    Return those fields and their values in parts, and the commands that finish the save.
    """
    body = f"{PREFIX}session:{session_id}"
    parts: list[list[Value]] = []
    rest: list[Command] = []
    count = room = 0
    for command in saving:
        if command[:2] != ("HSET", body):
            rest.append(command)
            continue
        if room <= 0:
            parts.append([])
            room = MAX_COMMIT_BYTES
        parts[-1] += command[2:]
        value = command[3]
        room -= ROW_BYTES + len(value if isinstance(value, bytes) else str(value))
        count += 1
    # The merge comes first, since it can fail, and a script that fails is not rolled back.
    return parts, [("MERGE", staged, body, count), *rest] if parts else rest


def _unclaimed_commands(ledger: Ledger, path: str) -> Iterator[Command]:
    removed, added = ledger.unclaimed_change()
    if removed:
        yield "HDEL", f"{PREFIX}unclaimed", path
        yield "ZREM", f"{PREFIX}queue:{removed.queue}", path
        yield "ZREM", f"{PREFIX}wakes", path
    if added:
        yield "HSET", f"{PREFIX}unclaimed", path, _encode_json(encode_unclaimed(added))
        yield "ZADD", f"{PREFIX}queue:{added.queue}", 0, path
        if added.wake_at is not None:
            yield "ZADD", f"{PREFIX}wakes", added.wake_at, path


def _session_commands(ledger: Ledger, session: SessionRecord, path: str) -> Iterator[Command]:
    heading = f"{secrets.token_hex(8)} {session.id} {session.head} {session.last_turn}"
    value = f"{heading} {_SESSION.dump(fields := encode_session(session))}"
    if later_fields := _SESSION.later_fields(fields):
        value += f"\n{_encode_json(later_fields)}"
    yield "HSET", f"{PREFIX}sessions", path, value
    if ledger.is_new:
        yield "ZADD", f"{PREFIX}paths", 0, path

    body = f"{PREFIX}session:{session.id}"
    before = None if ledger.is_new else ledger.loaded
    if (session.cut, session.latest_summary) != (
        (before.cut, before.latest_summary) if before else (0, 0)
    ):
        yield "HSET", body, "cut", session.cut
        if session.cut > session.latest_summary:
            yield "ZADD", f"{PREFIX}behind", 0, path
        else:
            yield "ZREM", f"{PREFIX}behind", path
    for slot, summary in ledger.summaries.items():
        # Emptied and not deleted, so that a bulk write stages it like the other fields.
        yield "HSET", body, slot.value, _encode_json(summary) if summary else ""
    for number in ledger.changed:
        yield from _turn_commands(ledger, ledger.turns[number], body)
    for blob_id, data in ledger.new_blobs.items():
        yield "HSET", body, f"b{blob_id}", data
    for row in ledger.new_rows:
        yield "HSET", body, f"m{row.turn}.{row.seq}", _MESSAGE.dump(encode_message(row))


def _turn_commands(ledger: Ledger, turn: TurnRecord, body: str) -> Iterator[Command]:
    row, before = encode_turn(turn), ledger.loaded_turns.get(turn.number)
    yield "HSET", body, f"t{turn.number}", _TURN.dump(row)
    if later_fields := _TURN.later_fields(row):
        yield "HSET", body, f"x{turn.number}", _encode_json(later_fields)
    elif before and _TURN.later_fields(encode_turn(before)):
        yield "HDEL", body, f"x{turn.number}"
    if turn.request_id is not None:
        yield "HSET", body, f"r{turn.request_id}", turn.number
