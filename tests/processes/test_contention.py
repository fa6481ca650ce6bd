"""One writer is slow, or stops at a bad moment. The others go on, and so can it."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import anyio
import pytest

from runtime import SessionKey, StorageError
from runtime.storage.session_writes import Append
from runtime.storage.urls import open_storage
from runtime.values.messages import PromptMessage, Role
from runtime.values.records import NewMessage

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

KEY = SessionKey("acme", "u1", "default", "chat")


def say(storage, process, *texts):
    messages = [NewMessage(PromptMessage(Role.USER, text), None, None) for text in texts]
    return storage.commit(process, [Append(KEY, messages, 0)])


async def said(storage):
    session = await storage.session(KEY)
    turns = await storage.turns(session.id, 1, session.last_turn)
    return [turn.messages[0].content.text for turn in turns]


class StallingProxy:
    """Makes a client look stopped halfway through the first request that contains `marker`.

    It holds back the last bytes of that request. From then on nothing passes in either direction,
    on any connection, until `resume` or `cut`. A client that heard the server hang up would
    reconnect and repeat its transaction, which a stopped process cannot do.
    """

    def __init__(self, url, marker):
        self._target = urlsplit(url)
        self._marker = marker
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets, self._pipes = [], []
        self._acceptor = threading.Thread(target=self._accept)
        self._released = threading.Event()
        self.stalled = threading.Event()
        self.url = url.replace(f":{self._target.port}/", f":{self._listener.getsockname()[1]}/")

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self.cut()
        for thread in self._pipes:
            thread.join()
        for each in (self._listener, *self._sockets):
            each.close()

    def resume(self):
        self._released.set()

    def cut(self):
        """Refuse new connections, and then end the open ones."""
        _hang_up(self._listener)
        self._acceptor.join()
        for each in self._sockets:
            _hang_up(each)
        self._released.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection((self._target.hostname, self._target.port))
                self._sockets += [client, server]
                for ends in ((client, server), (server, client)):
                    self._pipes.append(threading.Thread(target=self._pipe, args=ends))
                    self._pipes[-1].start()

    def _pipe(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if self._marker in data and not self.stalled.is_set():
                    self.stalled.set()
                    sink.sendall(data[:-3])
                    data = data[-3:]
                self._wait_while_stalled()
                sink.sendall(data)
        self._wait_while_stalled()
        _hang_up(sink)

    def _wait_while_stalled(self):
        if self.stalled.is_set():
            self._released.wait()


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


async def overtake_a_stopped_writer(url, write, afterwards):
    """Stop `write` inside its commit, and commit past it. Return all that the session then has.

    `afterwards` is given the proxy, to resume or cut the stopped writer.
    """
    async with open_storage(url) as other:
        await say(other, 2, "first")
        with StallingProxy(url, b"INSERT INTO runtime_messages") as proxy:
            async with open_storage(proxy.url) as stopped, anyio.create_task_group() as tasks:
                tasks.start_soon(write, stopped)
                try:
                    assert await anyio.to_thread.run_sync(proxy.stalled.wait, 30)
                    await say(other, 2, "second")
                finally:
                    afterwards(proxy)
        return await said(other)


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
async def test_a_writer_that_stops_halfway_through_a_request_loses_its_locks(
    server_of, kind, anyio_backend
):
    async def write(storage):
        with pytest.raises(StorageError):
            await say(storage, 1, "lost", "also lost")

    url = server_of(kind).new_database()
    assert await overtake_a_stopped_writer(url, write, StallingProxy.cut) == ["first", "second"]


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
async def test_a_writer_that_wakes_without_its_locks_writes_once_and_in_order(
    server_of, kind, anyio_backend
):
    async def write(storage):
        await say(storage, 1, "late", "also late")

    url = server_of(kind).new_database()
    texts = await overtake_a_stopped_writer(url, write, StallingProxy.resume)
    assert texts == ["first", "second", "late", "also late"]


def after_each_load(storage, action):
    load = storage._load

    async def load_and_act(writes):
        loaded = await load(writes)
        await action()
        return loaded

    storage._load = load_and_act


async def test_on_redis_a_slow_writer_is_not_starved_by_a_quick_one(server_of, anyio_backend):
    async def overtake():
        # The wait runs out only while the quick one is being held back.
        with anyio.move_on_after(0.2):
            await say(quick, 2, "quick")

    url = server_of("redis").new_database()
    async with open_storage(url) as slow, open_storage(url) as quick:
        after_each_load(slow, overtake)
        await say(slow, 1, "slow")
        assert (await said(quick)).count("slow") == 1


async def test_on_redis_a_writer_that_stops_holds_no_session_for_good(server_of, anyio_backend):
    async def overtake():
        await say(quick, 2, "quick")
        if len(await said(quick)) == 5:
            stop.cancel()

    url = server_of("redis").new_database()
    async with open_storage(url) as slow, open_storage(url) as quick:
        after_each_load(slow, overtake)
        with anyio.CancelScope() as stop:
            await say(slow, 1, "slow")
        assert await said(quick) == ["quick"] * 5
