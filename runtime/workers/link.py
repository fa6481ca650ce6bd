"""The host's side of one worker: its calls, and the process that runs them.

`WorkerLink.run` starts a process, and another whenever that one ends. Three tasks serve a process:

- The reader gives each piece straight to its call's sink. A call's own task sleeps from its start
  to its outcome.
- The writer sends requests in slices, the shortest request first. So requests of megabytes, however
  many, hold up neither the loop nor a short one. A long one still gets through, since rendering a
  request takes the loop longer than sending it. A request waits in its caller's own string, so the
  slots bound what waits.
- The watchdog kills a process that has calls and answers nothing. It counts its own checks, and not
  seconds, so that a host which was itself held up does not blame the worker.

When a process ends, for whatever reason, all of the link's calls fail as `unavailable`. Calls that
come later wait for the next process.
"""

import logging
import os
import pickle
import socket
import subprocess
import sys
from contextlib import suppress
from heapq import heappop, heappush
from itertools import count
from weakref import WeakSet

import anyio
from anyio.abc import Process
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from runtime.concurrency.wakeup import Wakeup
from runtime.errors import ErrorKind, ModelError
from runtime.values.model import Completion, LlmCall, Sink
from runtime.workers.channel import (
    ALIVE,
    CANCEL,
    OUTCOME,
    PART,
    PING,
    START,
    TEXT,
    Channel,
    Message,
)

logger = logging.getLogger("runtime")

_SLICE_CHARS = 64 * 1024
_START_TIMEOUT = 60.0
_CHECKS = 5  # The watchdog's checks in one `max_silence`.

# A worker ends when the host's end closes. A fork of the host must not keep that end open.
_host_ends: WeakSet[socket.socket] = WeakSet()


def _close_host_ends() -> None:
    for end in _host_ends:
        end.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_host_ends)


class _Call:
    __slots__ = ("ended", "model", "outcome", "request", "sent_chars", "sink")

    def __init__(self, model: bytes, request: LlmCall, sink: Sink) -> None:
        self.model = model
        self.request = request
        self.sink = sink
        self.sent_chars = 0
        self.ended = anyio.Event()
        self.outcome: Completion | Exception | None = None


class WorkerLink:
    """One of a runtime's workers. `pid` is None while its process is starting or has ended."""

    def __init__(self, max_idle: int, fast: bool, max_silence: float) -> None:
        self.calls: dict[int, _Call] = {}
        self.pid: int | None = None
        self.deaths = 0
        self.cpu_seconds = 0.0
        self._options = max_idle, fast
        self._max_silence = max_silence
        self._numbers = count(1)
        # A heap of requests' lengths and numbers. The writer drops those whose call has ended.
        self._unsent: list[tuple[int, int]] = []
        self._urgent: list[Message] = []
        self._silent_checks = 0
        self._earlier_cpu_seconds = 0.0
        self._failure = ""
        self._has_work = Wakeup()
        self._state_changed = Wakeup()

    async def call(self, model: bytes, request: LlmCall, sink: Sink) -> Completion | None:
        """Make one attempt in the worker. Return None if it cannot load the model."""
        await checkpoint_if_cancelled()
        number = next(self._numbers)
        call = self.calls[number] = _Call(model, request, sink)
        heappush(self._unsent, (len(request.text), number))
        self._has_work.notify()
        try:
            await call.ended.wait()
        finally:
            if number in self.calls:
                self._abandon(number, None)
        if isinstance(call.outcome, Exception):
            try:
                raise call.outcome
            finally:
                call.outcome = None  # The error's traceback holds this frame, which holds the call.
        return call.outcome

    async def wait_started(self) -> str:
        """Wait for the first process. Return why it could not start, or nothing if it did."""
        while self.pid is None and not self._failure:
            await self._state_changed.wait()
        return self._failure

    async def run(self) -> None:
        """Keep a process running until cancelled."""
        while True:
            try:
                self._failure = await self._run_process()
            except OSError as error:
                self._failure = f"could not be started: {error}"
            finally:
                had_started, self.pid = self.pid is not None, None
                self._fail_calls(self._failure or "was stopped")
            logger.warning("A call worker %s.", self._failure)
            self.deaths += 1
            self._earlier_cpu_seconds = self.cpu_seconds
            self._state_changed.notify()
            # What stopped one start may stop the next, so that is tried only for a call.
            while not had_started and not self.calls:
                await self._has_work.wait()
            self._failure = ""

    async def _run_process(self) -> str:
        """Start a process, and serve it for as long as it lives. Return how it ended."""
        ours, theirs = socket.socketpair()
        _host_ends.add(ours)
        with ours:
            with theirs:
                process = await self._spawn(theirs.fileno())
            try:
                with Channel(ours) as channel:
                    if failure := await self._serve(channel, process.pid):
                        return failure
                with anyio.move_on_after(1):  # It has closed its end, so it is on its way out.
                    await process.wait()
            finally:
                with suppress(ProcessLookupError):
                    if process.returncode is None:
                        process.kill()
                with anyio.CancelScope(shield=True):
                    await process.aclose()
        return f"ended with code {process.returncode}"

    async def _serve(self, channel: Channel, pid: int) -> str | None:
        """Return None once the process has closed the channel, or else why it must be killed."""
        with anyio.move_on_after(_START_TIMEOUT) as starting:
            try:
                self._deliver(await channel.receive())
            except OSError:
                return None
        if starting.cancelled_caught:
            return f"did not start in {_START_TIMEOUT:g} s"
        self.pid = pid
        self._state_changed.notify()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._write, channel)
            tasks.start_soon(self._watch, tasks.cancel_scope)
            try:
                while True:
                    self._deliver(await channel.receive())
            except OSError:
                tasks.cancel_scope.cancel()
                return None
        return f"answered nothing for {self._max_silence:g} s, and was killed"

    async def _spawn(self, descriptor: int) -> Process:
        code = (
            f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!a}; "
            f"from runtime.workers.process import serve; serve{(descriptor, *self._options)}"
        )
        with anyio.CancelScope(shield=True):  # A start cut short could lose the process.
            # In a session of its own, it does not get the Ctrl-C that is meant for the host.
            process = await anyio.open_process(
                [sys.executable, "-u", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=None,
                stderr=None,
                pass_fds=[descriptor],
                start_new_session=True,
            )
        return process  # noqa: RET504  To mypy, a cancel scope may swallow a return.

    def _deliver(self, messages: list[Message]) -> None:
        self._silent_checks = 0
        find = self.calls.get
        for number, kind, payload in messages:
            if (call := find(number)) is None:
                if kind == ALIVE:
                    self.cpu_seconds = self._earlier_cpu_seconds + payload
                continue
            try:
                if kind == TEXT:
                    call.sink.text(payload)
                elif kind == OUTCOME:
                    self._end(number, None if payload is None else _load_outcome(payload))
                else:
                    call.sink.reasoning(payload)
            except Exception as error:
                self._abandon(number, error)

    def _end(self, number: int, outcome: Completion | Exception | None) -> None:
        call = self.calls.pop(number)
        call.outcome = outcome
        call.ended.set()

    def _abandon(self, number: int, error: Exception | None) -> None:
        """End a call here, and have the worker close its socket."""
        if self.calls[number].sent_chars:
            self._urgent.append((number, CANCEL, None))
            self._has_work.notify()
        self._end(number, error)

    def _fail_calls(self, why: str) -> None:
        self._urgent.clear()
        self._unsent.clear()
        for number in list(self.calls):
            text = f"The worker process of this model call {why}."
            self._end(number, ModelError(text, kind=ErrorKind.UNAVAILABLE))

    async def _write(self, channel: Channel) -> None:
        with suppress(OSError):  # The reader reports the death, once it has read the last pieces.
            while True:
                while not (self._urgent or self._unsent):
                    await self._has_work.wait()
                if frame := self._next_frame():
                    await channel.send(frame)
                if self._unsent:
                    await checkpoint()

    def _next_frame(self) -> list[Message]:
        messages, self._urgent = self._urgent, []
        room = _SLICE_CHARS
        while self._unsent and room > 0:
            _, number = self._unsent[0]
            if (call := self.calls.get(number)) is None:
                heappop(self._unsent)
                continue
            request, start = call.request, call.sent_chars
            call.sent_chars += _SLICE_CHARS
            text = request.text[start : call.sent_chars]
            room -= len(text)
            if call.sent_chars < len(request.text):
                messages.append((number, PART, text))
            else:
                heappop(self._unsent)
                payload = call.model, request.session_id, call.sink.max_bytes, text
                messages.append((number, START, payload))
        return messages

    async def _watch(self, serving: anyio.CancelScope) -> None:
        while self._silent_checks <= _CHECKS:
            while not (self.calls or self._silent_checks):
                await self._has_work.wait()
            self._silent_checks += 1
            await anyio.sleep(self._max_silence / _CHECKS)
            if self._silent_checks == 1:
                self._urgent.append((0, PING, None))
                self._has_work.notify()
        serving.cancel()


def _load_outcome(data: bytes) -> Completion | Exception:
    outcome: Completion | Exception
    outcome, note = pickle.loads(data)
    if note and isinstance(outcome, Exception):
        outcome.add_note(note)
    return outcome
