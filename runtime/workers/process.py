"""A worker process: it runs the calls that the host sends, and sends their pieces back in batches.

Waking up for a chunk costs more CPU than handling it does. So a busy worker works in ticks: it
reads all that has arrived, sends one batch, and blocks until the next tick while chunks gather in
the kernel. A message from the host ends that pause at once. Only output causes a tick, so an idle
worker has no timer.

Sending blocks too. If the host falls behind, the worker stops reading its sockets, and TCP slows
the model servers down.
"""

import asyncio
import gc
import os
import pickle
import select
import signal
import socket
import threading
import time
import traceback
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import anyio
from anyio.abc import TaskGroup

from runtime.errors import ModelError, too_long
from runtime.transport import make_connections
from runtime.values.model import Completion, Connections, LlmCall, Model
from runtime.workers.channel import (
    ALIVE,
    CANCEL,
    OUTCOME,
    PART,
    PING,
    REASONING,
    START,
    TEXT,
    Channel,
    Message,
)

# The longest that a chunk waits for the worker to read it.
_TICK = 0.008
# With fewer calls than this there is little to batch, and the worker never pauses.
_BUSY_FROM = 8
# Opening a connection or ending a call takes several steps of the loop. This many run before each
# pause, or every step would wait for a tick of its own.
_STEPS_BEFORE_PAUSE = 4
# Adding a piece to a message copies its text, so past this length the piece starts another.
_MAX_JOINED_CHARS = 4096


def serve(descriptor: int, max_idle: int, fast: bool) -> None:
    """Run calls until the host closes its end of the socket, or dies."""
    # A service manager signals all of a service's processes, and the host needs us while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end = socket.socket(fileno=descriptor)
    end.set_inheritable(False)
    threading.Thread(target=_exit_with_host, args=(end,), daemon=True).start()
    options = {"use_uvloop": find_spec("uvloop") is not None}
    anyio.run(_serve, end, max_idle, fast, backend_options=options)


def _exit_with_host(end: socket.socket) -> None:
    """A thread does this, since a model may have blocked the loop."""
    hangup = select.poll()
    hangup.register(end, select.POLLHUP)
    hangup.poll()
    os._exit(0)


async def _serve(end: socket.socket, max_idle: int, fast: bool) -> None:
    channel = Channel(end)
    async with make_connections(max_idle, fast) as connections, anyio.create_task_group() as tasks:
        calls: dict[int, _Call] = {}
        outbox = _Outbox(channel, end, calls)
        worker = _Worker(connections, tasks, outbox, calls)
        gc.freeze()  # Spare each full collection a walk over all that was imported.
        outbox.report_alive()
        with channel, suppress(OSError):
            while True:
                worker.handle(await channel.receive())
        os._exit(0)


class _Outbox:
    """Gathers messages into batches, and keeps the worker's ticks."""

    def __init__(self, channel: Channel, end: socket.socket, calls: "dict[int, _Call]") -> None:
        self.batch: list[Message] = []
        self._channel = channel
        self._calls = calls
        self._call_soon = asyncio.get_running_loop().call_soon
        self._next_tick = 0.0
        self._from_host = select.poll()
        self._from_host.register(end, select.POLLIN)

    def add(self, message: Message) -> None:
        if not self.batch:
            self._call_soon(self._flush, _STEPS_BEFORE_PAUSE)
        self.batch.append(message)

    def report_alive(self) -> None:
        self.add((0, ALIVE, time.process_time()))

    def _flush(self, steps: int) -> None:
        is_busy = len(self._calls) >= _BUSY_FROM
        if steps and is_busy and time.monotonic() < self._next_tick:
            self._call_soon(self._flush, steps - 1)
            return
        batch, self.batch = self.batch, []
        with suppress(OSError):  # The host is gone, and the reader is about to find that out.
            self._channel.send_blocking(batch)
        pause = round((self._next_tick - time.monotonic()) * 1000)
        if is_busy and pause > 0:
            self._from_host.poll(pause)
        self._next_tick = time.monotonic() + _TICK


class _Call:
    """A call in flight, and the sink of its reply."""

    __slots__ = ("_batch", "_last", "_number", "_outbox", "_room", "max_bytes", "scope")

    def __init__(self, number: int, max_bytes: int, outbox: _Outbox) -> None:
        self.max_bytes = self._room = max_bytes
        self.scope = anyio.CancelScope()
        self._number = number
        self._outbox = outbox
        # This call's latest message, which can still grow if its batch has not been sent.
        self._last: list[Any] = []
        self._batch: list[Message] | None = None

    def text(self, piece: str, kind: int = TEXT) -> None:
        # The host's sink counts bytes exactly. This only bounds what waits here.
        self._room -= len(piece)
        if self._room < 0:
            raise too_long(self.max_bytes)
        outbox, last = self._outbox, self._last
        if self._batch is outbox.batch and last[1] == kind and len(last[2]) < _MAX_JOINED_CHARS:
            last[2] += piece
        else:
            self._batch, self._last = outbox.batch, [self._number, kind, piece]
            outbox.add(self._last)

    def reasoning(self, piece: str) -> None:
        self.text(piece, REASONING)


class _Worker:
    def __init__(
        self, connections: Connections, tasks: TaskGroup, outbox: _Outbox, calls: dict[int, _Call]
    ) -> None:
        self._connections = connections
        self._tasks = tasks
        self._outbox = outbox
        self._calls = calls
        self._parts: dict[int, str] = {}

    def handle(self, messages: list[Message]) -> None:
        for number, kind, payload in messages:
            if kind == START:
                self._start(number, *payload)
            elif kind == PART:
                self._parts[number] = self._extend(number, payload)
            elif kind == CANCEL:
                self._parts.pop(number, None)
                if call := self._calls.get(number):
                    call.scope.cancel()
            elif kind == PING:
                self._outbox.report_alive()

    def _extend(self, number: int, part: str) -> str:
        # CPython grows a string in place if only a local holds it. Joining megabytes at the end
        # would hold up the other calls.
        text = self._parts.pop(number, "")
        text += part
        return text

    def _start(self, number: int, packed: bytes, session_id: str, limit: int, last: str) -> None:
        request = LlmCall(session_id, self._extend(number, last))
        try:
            model = _load_model(packed)
        except (Exception, SystemExit):  # Importing a module can raise anything.
            self._outbox.add((number, OUTCOME, None))
            return
        self._calls[number] = _Call(number, limit, self._outbox)
        self._tasks.start_soon(self._run, number, model, request, name="model call")

    async def _run(self, number: int, model: Model, request: LlmCall) -> None:
        call = self._calls[number]
        outcome: Completion | Exception
        with call.scope:
            try:
                outcome = await model.run(request, self._connections, call)
            except Exception as error:
                outcome = error
            self._outbox.report_alive()
            self._outbox.add((number, OUTCOME, _dump_outcome(outcome)))
        del self._calls[number]


@lru_cache(maxsize=256)
def _load_model(packed: bytes) -> Model:
    model: Model = pickle.loads(packed)
    return model


def _dump_outcome(outcome: Completion | Exception) -> bytes:
    note = ""
    if isinstance(outcome, Exception) and not isinstance(outcome, ModelError):
        # It is a bug, and pickle drops the traceback that shows where.
        note = "In a call worker:\n" + "".join(traceback.format_exception(outcome))
    try:
        data = pickle.dumps((outcome, note))
        if isinstance(outcome, Exception):
            pickle.loads(data)  # An error whose class takes other arguments fails only here.
    except Exception as error:
        stand_in = RuntimeError(f"A worker cannot send back a {type(outcome).__name__}: {error}")
        return pickle.dumps((stand_in, note))
    return data
