"""An optional Redis beside the storage, through which processes share limits and send messages.

Everything in it may be lost, so no call here raises. While Redis is down or slow, `tell` drops its
operation and `ask` returns None.
"""

import json
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from importlib.resources import files
from typing import Any

import anyio

from runtime.concurrency.wakeup import Wakeup
from runtime.storage.redis.connection import RedisConnection, Value, connect

logger = logging.getLogger("runtime")

# The longest that a turn waits for Redis. After one timeout, no turn waits for Redis again
# until it has answered.
PATIENCE = 0.3
RETRY_INTERVAL = 0.5
_TIMEOUT = 3.0
_BLOCK_MS = 1000
_MAX_BATCH = 500
_MAX_QUEUE = 20_000

_SCRIPT = (files(__package__) / "sidecar.lua").read_text("utf-8")

# coredis logs a traceback for each attempt to reach a hung server. A sidecar warns once instead.
_in_sidecar = ContextVar("in_sidecar", default=False)
logging.getLogger("coredis").addFilter(lambda record: not _in_sidecar.get())


class _Answer:
    def __init__(self) -> None:
        self.value: Any = None
        self.given = anyio.Event()


_Operation = tuple[tuple[Value, ...], _Answer | None]


class RedisSidecar:
    """Runs the operations of sidecar.lua in order. A batch is whatever queued during the last one.

    `namespace` names the database, and belongs in every key that is not a random id.
    """

    def __init__(self, url: str, namespace: str) -> None:
        connect(url)  # To refuse a malformed URL now.
        self.namespace = namespace
        self._url = url
        self._queue: deque[_Operation] = deque()
        self._batch: list[_Operation] = []
        self._queued = Wakeup()
        self._first_try_ended = anyio.Event()
        self._connected = self._is_slow = self._warned = False

    @property
    def up(self) -> bool:
        return self._connected and not self._is_slow and len(self._queue) < _MAX_QUEUE

    def tell(self, *words: Value) -> None:
        if self._connected and len(self._queue) < _MAX_QUEUE:
            self._queue.append((words, None))
            self._queued.notify()

    async def ask(self, *words: Value) -> Any:
        """Return the operation's result, or None if Redis is down or slow."""
        if not self.up:
            return None
        answer = _Answer()
        self._queue.append((words, answer))
        self._queued.notify()
        with anyio.move_on_after(PATIENCE):
            await answer.given.wait()
        if not answer.given.is_set():
            self._is_slow = True
        return answer.value

    def send(self, process: int, *message: object) -> None:
        self.tell("send", process, json.dumps(message, separators=(",", ":")))

    @asynccontextmanager
    async def serving(self, process: int, receive: Callable[..., None]) -> AsyncIterator[None]:
        """Keep connected, and call `receive` with the values of each message to `process`."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._run, process, receive)
            with anyio.move_on_after(PATIENCE):
                await self._first_try_ended.wait()
            yield
            await self.ask("ping")  # Its answer follows all that is still queued.
            tasks.cancel_scope.cancel()

    async def _run(self, process: int, receive: Callable[..., None]) -> None:
        _in_sidecar.set(True)
        while True:
            connection = connect(self._url)
            try:
                async with connection.client, anyio.create_task_group() as tasks:
                    with anyio.fail_after(_TIMEOUT):
                        # A write, since a full or read-only Redis still answers reads.
                        await connection.run(_SCRIPT, 3, "send", process, '["wake"]')
                    self._connected, self._is_slow = True, False
                    self._first_try_ended.set()
                    tasks.start_soon(self._listen, connection, process, receive)
                    await self._write(connection)
            except Exception as error:
                self._warn(connection, error)
            finally:
                self._disconnect()
            await anyio.sleep(RETRY_INTERVAL)

    async def _write(self, connection: RedisConnection) -> None:
        queue = self._queue
        while True:
            while not queue:
                await self._queued.wait()
            self._batch = [queue.popleft() for _ in range(min(len(queue), _MAX_BATCH))]
            arguments = [word for words, _ in self._batch for word in (len(words), *words)]
            with anyio.fail_after(_TIMEOUT):
                values = await connection.run(_SCRIPT, *arguments, repeatable=False)
            for (_, answer), value in zip(self._batch, values, strict=True):
                if answer is not None:
                    answer.value = value
                    answer.given.set()
            self._batch, self._is_slow = [], False

    async def _listen(
        self, connection: RedisConnection, process: int, receive: Callable[..., None]
    ) -> None:
        # Released processes share these keys and the field "letter", so the names must stay.
        inbox = f"runtime:front:inbox:{process}"
        after: bytes | str = "0"
        while True:
            with anyio.fail_after(_TIMEOUT):
                found = await connection.client.xread(
                    {inbox: after}, count=_MAX_BATCH, block=_BLOCK_MS
                )
            entries = [entry for stream in (found or {}).values() for entry in stream]
            if entries:
                after = entries[-1].identifier
                self.tell("read", process, *(entry.identifier for entry in entries))
            else:
                # Read from the start again: if Redis was flushed and its clock went back, new
                # entries have lower ids than the last one that we saw.
                after = "0"
                self._warned = False
            for entry in entries:
                receive(*json.loads(entry.field_values[b"letter"]))

    def _disconnect(self) -> None:
        self._connected = False
        self._first_try_ended.set()
        for _, answer in (*self._batch, *self._queue):
            if answer is not None:
                answer.given.set()
        self._batch = []
        self._queue.clear()

    def _warn(self, connection: RedisConnection, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if not self._warned:
            self._warned = True
            logger.warning(
                "%s Until it is back, rate limits count for each process, and readers on other "
                "processes get whole messages.",
                connection.explain(error),
            )
