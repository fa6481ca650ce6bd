"""Tails in Redis, so that a session which moves to another process is not read from SQL again.

A copy carries its revision, so `Tail.valid_for` keeps it from being stale as it does our own.
"""

import json
from collections import deque
from typing import TYPE_CHECKING

import anyio

from runtime.sessions.store import Tail
from runtime.storage.encoding import decode_message, encode_message
from runtime.values.messages import TurnStatus
from runtime.values.records import MessageRecord, PastTurn, SessionRecord

if TYPE_CHECKING:
    from runtime.storage.redis.sidecar import RedisSidecar

_MAX_BYTES = 256 * 1024
_MAX_UNDROPPED = 100_000
_DROP_BATCH = 500
_DROP_INTERVAL = 0.5


class HotTails:
    def __init__(self, sidecar: "RedisSidecar") -> None:
        self._sidecar = sidecar
        # Deleted sessions whose copies Redis may still have.
        self._undropped: deque[int] = deque(maxlen=_MAX_UNDROPPED)

    def _name(self, session_id: int) -> str:
        # A copy of a database has the same ids.
        return f"{self._sidecar.namespace}:{session_id}"

    def keep(self, tail: Tail) -> None:
        size = sum(len(message.text) for turn in tail.turns for message in turn.messages)
        if self._sidecar.up and size <= _MAX_BYTES and len(text := _encode(tail)) <= _MAX_BYTES:
            self._sidecar.tell("keep", self._name(tail.session_id), text)

    async def improve(self, known: Tail, session: SessionRecord, last: int) -> Tail:
        """Return whichever of `known` and the shared copy comes closer to the turn `last`."""
        if known.last >= last:
            return known
        text = await self._sidecar.ask("tail", self._name(session.id))
        if not text:
            return known
        shared = _decode(session.id, text).valid_for(session)
        return shared._replace(marks=known.marks) if known.last < shared.last <= last else known

    def drop(self, session_id: int) -> None:
        self._sidecar.tell("drop", self._name(session_id))
        self._undropped.append(session_id)

    async def run(self) -> None:
        """Repeat each drop until Redis confirms it, so that none is lost in an outage."""
        while True:
            await anyio.sleep(_DROP_INTERVAL)
            while self._undropped and self._sidecar.up:
                count = min(len(self._undropped), _DROP_BATCH)
                batch = [self._undropped.popleft() for _ in range(count)]
                if not await self._sidecar.ask("drop", *map(self._name, batch)):
                    self._undropped += batch


def _encode(tail: Tail) -> bytes:
    turns = [
        turn._asdict()
        | {"messages": [encode_message(MessageRecord(0, 0, 0, 0, each)) for each in turn.messages]}
        for turn in tail.turns
    ]
    fields = (tail.revision, tail.first, tail.last, turns)
    return json.dumps(fields, separators=(",", ":")).encode()


def _decode(session_id: int, text: bytes) -> Tail:
    revision, first, last, turns = json.loads(text)
    for turn in turns:
        turn["status"] = TurnStatus(turn["status"])
        turn["messages"] = tuple(decode_message(row).content for row in turn["messages"])
    return Tail(session_id, revision, first, last, tuple(PastTurn(**turn) for turn in turns))
