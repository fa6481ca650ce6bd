"""Messages between processes, through Redis: wake-ups, and replies that are not stored yet.

A reader of another process's turn asks that process to *forward* it, and asks again every second
while it listens. The process then sends the new text in fragments, each of which says where in the
reply it belongs. No message decides anything. One that is lost costs time, until storage is polled.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from weakref import WeakSet

import anyio
from anyio.abc import TaskGroup

from runtime.concurrency.wakeup import Wakeup
from runtime.sessions.log import MessageStart, Reasoning, TurnLog
from runtime.sessions.run import TurnRun
from runtime.storage.base import Storage, Write, WriteOutcome
from runtime.storage.group_commit import GroupCommit
from runtime.storage.writes import Inspect
from runtime.values.records import Claim

if TYPE_CHECKING:  # It needs the extra `redis`.
    from runtime.storage.redis.sidecar import RedisSidecar

# How often storage is still polled, in case a message was lost.
BACKSTOP = 1.0
# A reader that has not asked again for this long has left.
_FORWARD_FOR = 4.0
_BATCH_INTERVAL = 0.02


class Fragment(NamedTuple):
    """`offset` and `reasoning` count the message's characters of each kind before this one."""

    attempt: int
    message: int
    offset: int
    reasoning: int
    is_reasoning: bool = False
    text: str = ""


class FragmentCursor:
    """Reads a log as fragments, from the start of its latest message."""

    def __init__(self, log: TurnLog) -> None:
        self._items = items = log.items
        backwards = range(len(items) - 1, -1, -1)
        self._index = next((at for at in backwards if isinstance(items[at], MessageStart)), 0)
        self._next = Fragment(0, 0, 0, 0)

    @property
    def is_behind(self) -> bool:
        return self._index < len(self._items)

    def read(self) -> tuple[list[Fragment], bool]:
        """Return the new fragments, and whether storage may have new rows.

        With nothing new there is one empty fragment, which shows a reader whether it missed any.
        """
        fragments, stored = [], False
        for item in self._items[self._index :]:
            at = self._next
            if isinstance(item, str):
                fragments.append(at._replace(text=item))
                self._next = at._replace(offset=at.offset + len(item))
            elif isinstance(item, Reasoning):
                fragments.append(at._replace(is_reasoning=True, text=item.text))
                self._next = at._replace(reasoning=at.reasoning + len(item.text))
            else:
                stored = True
                if isinstance(item, MessageStart):
                    self._next = Fragment(*item, 0, 0)
        self._index = len(self._items)
        return fragments or [self._next], stored


class FragmentReceiver(Protocol):
    def receive(self, fragments: Sequence[Fragment], stored: bool) -> None: ...


class _Forwarding:
    """One other process's request to be sent one of our turns."""

    def __init__(self, log: TurnLog) -> None:
        self.cursor = FragmentCursor(log)
        self.idle = anyio.CancelScope()
        self.until = 0.0


class Relay:
    def __init__(
        self,
        sidecar: "RedisSidecar",
        commits: GroupCommit,
        runs: Mapping[Claim, TurnRun],
        tasks: TaskGroup,
    ) -> None:
        self._sidecar = sidecar
        self._process = commits.process
        self._runs = runs
        self._tasks = tasks
        self._has_notice = False
        self._notice_came = Wakeup()
        # By the reader's process and our run.
        self._forwardings: dict[tuple[int, int], _Forwarding] = {}
        # Weak, since a reader that leaves says nothing.
        self._receivers: dict[Claim, WeakSet[FragmentReceiver]] = {}
        commits.subscribe(self._wake_other_processes)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        self._tasks.start_soon(self._forget_readers)
        async with self._sidecar.serving(self._process, self._on_message):
            yield
            for reader, run in self._forwardings:
                self._send_fragments(reader, run, [], True)

    @property
    def up(self) -> bool:
        return self._sidecar.up

    def _wake_other_processes(self, write: Write[Any], outcome: WriteOutcome) -> None:
        if not isinstance(write, Inspect):
            for process in {claim.process for claim in outcome.claims} - {self._process}:
                self._sidecar.send(process, "wake")

    async def wait_for_notice(self, storage: Storage) -> None:
        if storage.wakes_waiters or not self.up:
            await storage.wait_for_notice(self._process)
            return
        if not self._has_notice:
            with anyio.move_on_after(BACKSTOP):
                await self._notice_came.wait()
        self._has_notice = False

    def follow(self, claim: Claim, receiver: FragmentReceiver, from_start: bool) -> None:
        """Ask the turn's process to forward it for a few seconds more."""
        self._receivers.setdefault(claim, WeakSet()).add(receiver)
        self._sidecar.send(claim.process, "follow", self._process, claim.run, from_start)

    async def _forget_readers(self) -> None:
        while True:
            await anyio.sleep(_FORWARD_FOR)
            self._receivers = {claim: each for claim, each in self._receivers.items() if each}

    def _on_message(self, kind: str, *words: Any) -> None:
        # Processes of earlier releases send and expect these same words.
        if kind == "wake":
            self._has_notice = True
            self._notice_came.notify()
        elif kind == "follow":
            self._on_follow(*words)
        elif kind == "pieces":
            process, run, fragments, stored = words
            fragments = [Fragment(*each) for each in fragments]
            for receiver in self._receivers.get(Claim(process, run), ()):
                receiver.receive(fragments, stored)

    def _on_follow(self, reader: int, run_id: int, from_start: bool) -> None:
        run = self._runs.get(Claim(self._process, run_id))
        if run is None:
            self._send_fragments(reader, run_id, [], True)
            return
        forwarding = self._forwardings.get((reader, run_id))
        if forwarding is None:
            forwarding = self._forwardings[reader, run_id] = _Forwarding(run.log)
            self._tasks.start_soon(self._forward, reader, run_id, run.log, forwarding)
        elif from_start:
            forwarding.cursor = FragmentCursor(run.log)
        forwarding.until = anyio.current_time() + _FORWARD_FOR
        forwarding.idle.cancel()

    async def _forward(self, reader: int, run: int, log: TurnLog, forwarding: _Forwarding) -> None:
        while anyio.current_time() < forwarding.until:
            fragments, stored = forwarding.cursor.read()
            self._send_fragments(reader, run, fragments, stored or log.is_closed)
            if log.is_closed:
                break
            forwarding.idle = anyio.CancelScope(deadline=forwarding.until)
            await anyio.sleep(_BATCH_INTERVAL)
            if not log.is_closed and not forwarding.cursor.is_behind:
                with forwarding.idle:
                    await log.wait_for_more()
        del self._forwardings[reader, run]

    def _send_fragments(
        self, reader: int, run: int, fragments: list[Fragment], stored: bool
    ) -> None:
        self._sidecar.send(reader, "pieces", self._process, run, fragments, stored)
