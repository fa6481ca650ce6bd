"""What many tests need to say."""

import inspect
import json
from collections import Counter
from contextlib import asynccontextmanager

import anyio

from runtime import Limits, StorageError, open_runtime
from runtime.storage.base import LastingStorageError, Storage
from runtime.storage.in_memory import MemoryStorage
from runtime.values.messages import ToolCall


def session(rt, name="chat", tenant="acme", user="u1"):
    return rt.scope(tenant, user).session(name)


def texts(messages):
    return [message.text for message in getattr(messages, "messages", messages)]


async def statuses(chat):
    return list({message.turn: message.status for message in await chat.history()}.values())


async def first_piece(turn):
    return await anext(turn.text())


class FlakyStorage(MemoryStorage):
    """Commits can be held back, fail while it is `down`, `fail` for good, or lose their answer."""

    def __init__(self):
        super().__init__()
        self.hold = None
        self.holding = anyio.Event()
        self.fail = self.lose_answer = lambda writes: False
        self.down = False
        self.lost_as = StorageError

    async def commit(self, process, writes):
        if self.hold is not None:
            self.holding.set()
            await self.hold.wait()
        if self.down:
            raise StorageError("The commit failed.")
        if self.fail(writes):
            raise LastingStorageError("The commit failed.")
        outcomes = await super().commit(process, writes)
        if self.lose_answer(writes):
            raise self.lost_as("The connection was lost.")
        return outcomes

    async def beat(self, process, silence=10.0):
        if self.down:
            raise StorageError("The database is down.")
        return await super().beat(process, silence)


def once(kind):
    """Match the first batch that has a write of this class."""
    seen = []

    def matches(writes):
        if seen or not any(isinstance(write, kind) for write in writes):
            return False
        seen.append(True)
        return True

    return matches


def dialogue(count, first=1):
    """`count` turns as OpenAI-style messages: q1, a1, q2, a2 ..."""
    return [
        {"role": role, "content": f"{letter}{number}"}
        for number in range(first, first + count)
        for role, letter in (("user", "q"), ("assistant", "a"))
    ]


def call(name, call_id="c1", text=None, /, **arguments):
    return ToolCall(call_id, name, json.dumps(arguments) if text is None else text)


@Storage.register
class Connection:
    """One process's way to a shared storage, which can be cut."""

    def __init__(self, storage, oldest_version=None):
        self.is_cut = False
        self.oldest_version = oldest_version
        self.calls = Counter()
        self._storage = storage

    def __getattr__(self, name):
        found = getattr(self._storage, name)
        if not inspect.iscoroutinefunction(found) or name == "wait_for_notice":
            return found

        async def call(*args, **kwargs):
            if self.is_cut:
                raise StorageError("The connection is cut.")
            self.calls[name] += 1
            result = await found(*args, **kwargs)
            if name == "beat" and self.oldest_version:
                return result._replace(oldest_version=self.oldest_version)
            return result

        return call


@asynccontextmanager
async def crashing(agent, storage, **options):
    """A runtime that storage never hears from again once the block is left."""
    connection = Connection(storage)
    limits = Limits(shutdown_grace=0)
    async with open_runtime(agent, storage=connection, limits=limits, **options) as rt:
        try:
            yield rt
        finally:
            connection.is_cut = True
