"""Records as Redis values, and a ledger's changes as commands."""

import json
import secrets
from collections.abc import Iterator, Sequence

from runtime.storage.encoding import (
    Row,
    decode_session,
    decode_turn,
    encode_message,
    encode_session,
    encode_turn,
    to_path,
)
from runtime.storage.ledger import Ledger
from runtime.storage.redis.link import PREFIX, Value
from runtime.values.records import SessionRecord, TurnRecord

_FINGERPRINT = 8


def _dump(row: Row) -> str:
    return json.dumps(row, ensure_ascii=False, separators=(",", ":"), default=bytes.hex)


def read_session(value: bytes) -> SessionRecord:
    return decode_session(json.loads(value.split(b" ", 4)[4]))


def read_version(value: bytes) -> bytes:
    return value.partition(b" ")[0]


def read_turn(value: bytes) -> TurnRecord:
    row = json.loads(value)
    row[_FINGERPRINT] = row[_FINGERPRINT] and bytes.fromhex(row[_FINGERPRINT])
    return decode_turn(row)


def commands(ledger: Ledger, process: int) -> Iterator[Sequence[Value]]:
    """What saves the ledger. Nothing, if it did not change."""
    path, session = to_path(ledger.key), ledger.session
    if session is not None:
        for mark, vectors, afresh in ledger.vectors:
            name = f"{PREFIX}vectors:{session.id}"
            if afresh:
                yield "UNLINK", name
            yield "HSET", name, "mark", _dump(mark)
            for digest, vector in vectors.items():
                yield "HSET", name, f"{mark.model}.{digest}", vector
    if session is ledger.loaded and not ledger.changed:
        return
    claims = {turn.claim for turn in ledger.open_turns() if turn.claim}
    for claim in ledger.loaded_claims - claims:
        yield "HDEL", f"{PREFIX}claims:{claim.process}", claim.run
    for claim in claims - ledger.loaded_claims:
        yield "HSET", f"{PREFIX}claims:{claim.process}", claim.run, path
        yield "SADD", f"{PREFIX}owners", claim.process
    for other in ledger.to_notify(process):
        yield "SADD", f"{PREFIX}notices:{other}", path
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


def _session_commands(
    ledger: Ledger, session: SessionRecord, path: str
) -> Iterator[Sequence[Value]]:
    heading = f"{secrets.token_hex(8)} {session.id} {session.head} {session.last_turn}"
    yield "HSET", f"{PREFIX}sessions", path, f"{heading} {_dump(encode_session(session))}"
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
        yield "HSET", body, slot.value, _dump(summary)
    for number in ledger.changed:
        turn = ledger.turns[number]
        yield "HSET", body, f"t{number}", _dump(encode_turn(turn))
        if turn.request_id is not None:
            yield "HSET", body, f"r{turn.request_id}", number
    for row in ledger.messages:
        yield "HSET", body, f"m{row.turn}.{row.seq}", _dump(encode_message(row))
