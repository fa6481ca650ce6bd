"""One writer is slow, or stops at a bad moment. The others go on, and so can it."""

import socket
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import anyio
import pytest

from runtime import SessionKey, StorageError
from runtime.storage.urls import open_storage
from runtime.storage.writes import Append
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


@contextmanager
def stalling(url, marker):
    """A proxy that sends all but the last bytes of a request with `marker`, and then nothing."""
    target, stalled, sockets, threads = urlsplit(url), threading.Event(), [], []

    def spawn(function, *arguments):
        threads.append(threading.Thread(target=function, args=arguments))
        threads[-1].start()

    def pipe(source, sink, marker):
        with suppress(OSError):
            while data := source.recv(65536):
                if marker and marker in data and not stalled.is_set():
                    sink.sendall(data[:-3])
                    stalled.set()
                    return
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                server = socket.create_connection((target.hostname, target.port))
                sockets.extend([client, server])
                spawn(pipe, client, server, marker)
                spawn(pipe, server, client, None)

    def cut():
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    listener = socket.create_server(("127.0.0.1", 0))
    sockets.append(listener)
    spawn(accept)
    try:
        yield url.replace(f":{target.port}/", f":{listener.getsockname()[1]}/"), stalled, cut
    finally:
        cut()
        for thread in threads:
            thread.join()
        for each in sockets:
            each.close()


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
async def test_a_writer_that_stops_halfway_through_a_request_loses_its_locks(
    server_of, kind, anyio_backend
):
    async def stop_halfway():
        with pytest.raises(StorageError):
            await say(stopped, 1, "lost", "also lost")

    url = server_of(kind).new_database()
    async with open_storage(url) as other:
        await say(other, 2, "first")
        with stalling(url, b"INSERT INTO runtime_messages") as (through, stalled, cut):
            async with open_storage(through) as stopped, anyio.create_task_group() as tasks:
                tasks.start_soon(stop_halfway)
                try:
                    assert await anyio.to_thread.run_sync(stalled.wait, 30)
                    await say(other, 2, "second")
                finally:
                    cut()
        assert (await said(other))[:2] == ["first", "second"]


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
