"""Letters between processes, through Redis: wake-ups, and the pieces of replies on their way.

No letter decides anything. One that is lost costs time, until storage is polled.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakSet

import anyio
from anyio.abc import TaskGroup

from runtime.sessions.log import TurnLog
from runtime.sessions.pieces import Cutter, Piece
from runtime.storage.base import Storage, Write, WriteOutcome
from runtime.storage.writes import Inspect
from runtime.values.records import Claim

if TYPE_CHECKING:
    from runtime.sessions.registry import SessionRegistry
    from runtime.storage.redis.sidecar import RedisSidecar

# How often storage is still polled, in case a letter was lost.
BACKSTOP = 1.0
# A reader asks again at each poll. One that has not for this long has left.
_FOLLOW_LIFE = 4.0
_BATCH_INTERVAL = 0.02


class Follower(Protocol):
    def hear(self, pieces: Sequence[Piece], stored: bool) -> None: ...


class _Mirror:
    """One process's wish to hear one of our turns."""

    def __init__(self, log: TurnLog) -> None:
        self.cutter = Cutter(log)
        self.idle = anyio.CancelScope()
        self.until = 0.0


class Relay:
    _tasks: TaskGroup

    def __init__(self, registry: "SessionRegistry", sidecar: "RedisSidecar") -> None:
        self._registry = registry
        self._sidecar = sidecar
        self._woken = anyio.Event()
        self._mirrors: dict[tuple[int, int], _Mirror] = {}
        # Weak, since a reader that leaves says nothing.
        self._followers: dict[Claim, WeakSet[Follower]] = {}

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with anyio.create_task_group() as self._tasks:
            self._tasks.start_soon(self._forget_readers)
            async with self._sidecar.serving(self._registry.process, self._receive):
                yield
                for reader, run in self._mirrors:
                    self._send_pieces(reader, run, [], True)
            self._tasks.cancel_scope.cancel()

    @property
    def up(self) -> bool:
        return self._sidecar.up

    def committed(self, write: Write[Any], outcome: WriteOutcome) -> None:
        if not isinstance(write, Inspect):
            for process in {claim.process for claim in outcome.claims} - {self._registry.process}:
                self._sidecar.send(process, "wake")

    async def wait_for_notice(self, storage: Storage) -> None:
        if storage.wakes_waiters or not self.up:
            await storage.wait_for_notice(self._registry.process)
            return
        with anyio.move_on_after(BACKSTOP):
            await self._woken.wait()
        if self._woken.is_set():
            self._woken = anyio.Event()

    def follow(self, claim: Claim, follower: Follower, from_start: bool) -> None:
        """Ask the turn's process to send its pieces for a few seconds more."""
        self._followers.setdefault(claim, WeakSet()).add(follower)
        self._sidecar.send(claim.process, "follow", self._registry.process, claim.run, from_start)

    async def _forget_readers(self) -> None:
        while True:
            await anyio.sleep(_FOLLOW_LIFE)
            self._followers = {claim: each for claim, each in self._followers.items() if each}

    def _receive(self, kind: str, *words: Any) -> None:
        if kind == "wake":
            self._woken.set()
        elif kind == "follow":
            self._on_follow(*words)
        elif kind == "pieces":
            process, run, pieces, stored = words
            pieces = [Piece(*each) for each in pieces]
            for follower in self._followers.get(Claim(process, run), ()):
                follower.hear(pieces, stored)

    def _on_follow(self, reader: int, run_id: int, from_start: bool) -> None:
        run = self._registry.runs.get(Claim(self._registry.process, run_id))
        if run is None:
            self._send_pieces(reader, run_id, [], True)
            return
        mirror = self._mirrors.get((reader, run_id))
        if mirror is None:
            mirror = self._mirrors[reader, run_id] = _Mirror(run.log)
            self._tasks.start_soon(self._mirror, reader, run_id, run.log, mirror)
        elif from_start:
            mirror.cutter = Cutter(run.log)
        mirror.until = anyio.current_time() + _FOLLOW_LIFE
        mirror.idle.cancel()

    async def _mirror(self, reader: int, run: int, log: TurnLog, mirror: _Mirror) -> None:
        while anyio.current_time() < mirror.until:
            pieces, stored = mirror.cutter.cut()
            self._send_pieces(reader, run, pieces, stored or log.end is not None)
            if log.end is not None:
                break
            mirror.idle = anyio.CancelScope(deadline=mirror.until)
            await anyio.sleep(_BATCH_INTERVAL)
            if log.end is None and not mirror.cutter.behind:
                with mirror.idle:
                    await log.wait_for_more()
        del self._mirrors[reader, run]

    def _send_pieces(self, reader: int, run: int, pieces: list[Piece], stored: bool) -> None:
        self._sidecar.send(reader, "pieces", self._registry.process, run, pieces, stored)
