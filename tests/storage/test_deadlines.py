"""A server that goes silent. The tests decide when time passes."""

import socket
import threading
from contextlib import closing, suppress
from urllib.parse import urlsplit

import psycopg
import pymysql
import pytest

from runtime import InvalidInputError, StorageError
from runtime.storage.redis import connection as redis_connection
from runtime.storage.sql import mysql, postgresql
from runtime.storage.sql.patience import SILENCE, STATEMENT_DEADLINE, Patience
from runtime.storage.urls import open_storage

pytestmark = pytest.mark.anyio

on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


class SilencingProxy:
    """After `silence`, the open connections take in all that they are sent and pass nothing on."""

    def __init__(self, url):
        self._port = urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets, self._pipes, self._silent = [], [], set()
        self._acceptor = threading.Thread(target=self._accept)
        # The connections whose client has sent something in vain, and is still there.
        self.waiting = set()
        self.silences_new_ones = False
        self.url = url.replace(f":{self._port}/", f":{self._listener.getsockname()[1]}/")

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._acceptor.join()
        self.drop_connections()
        for thread in self._pipes:
            thread.join()
        for each in (self._listener, *self._sockets):
            each.close()

    def silence(self):
        self._silent.update(self._sockets)

    def drop_connections(self):
        for each in self._sockets:
            _hang_up(each)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [client, server]
                if self.silences_new_ones:
                    self.silence()
                for ends in ((client, server, True), (server, client, False)):
                    self._pipes.append(threading.Thread(target=self._pipe, args=ends))
                    self._pipes[-1].start()

    def _pipe(self, source, sink, is_client):
        with suppress(OSError):
            while data := source.recv(65536):
                if source not in self._silent:
                    sink.sendall(data)
                elif is_client:
                    self.waiting.add(source)
        self.waiting.discard(source)
        if is_client or source not in self._silent:
            _hang_up(sink)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Clock:
    """The SQL drivers' clock. Each look moves it on by `SILENCE`, but only while `runs()`."""

    def __init__(self):
        self.now = 0.0
        self.runs = lambda: False
        self.is_paused = False
        # What the server said each time that it was asked whether it was running a statement.
        self.answers = []

    def __call__(self):
        if not self.is_paused and self.runs():
            self.now += SILENCE
        return self.now

    def paused_during(self, is_running):
        def ask(*arguments):
            self.is_paused = True
            self.answers.append(is_running(*arguments))
            self.is_paused = False
            return self.answers[-1]

        return ask


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (postgresql, mysql):
        monkeypatch.setattr(module, "monotonic", clock)
        monkeypatch.setattr(module, "_is_running", clock.paused_during(module._is_running))
    return clock


def gives_up_after(patience, start=0):
    for second in range(1000):
        try:
            patience.note_silence(start + second)
        except TimeoutError:
            return second
    return None


def test_a_statement_that_the_server_does_not_know_is_given_up_before_its_deadline():
    assert gives_up_after(Patience(STATEMENT_DEADLINE, lambda: False)) == SILENCE + 1


def test_a_statement_that_is_running_has_until_its_deadline():
    assert gives_up_after(Patience(300, lambda: True)) == 300


def test_an_answer_that_comes_while_the_server_is_asked_saves_the_connection():
    patience = Patience(STATEMENT_DEADLINE, lambda: False)
    patience.note_silence(0)
    patience.note_silence(SILENCE)
    patience.note_progress()
    assert gives_up_after(patience, start=500) == SILENCE + 1


@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
@pytest.mark.parametrize("seconds", ["0", "-1", "soon", "inf", "nan"])
def test_a_deadline_must_be_a_time(scheme, seconds):
    with pytest.raises(InvalidInputError, match="statement_deadline"):
        open_storage(f"{scheme}://127.0.0.1/db?statement_deadline={seconds}")


@pytest.mark.slow
@on_asyncio
@pytest.mark.parametrize("kind", ["postgresql", "pgbouncer", "mysql", "mysql9"])
async def test_a_call_on_a_silent_sql_connection_is_made_again_on_a_new_one(kind, server_of, clock):
    with SilencingProxy(server_of(kind).new_database()) as proxy:
        clock.runs = lambda: proxy.waiting
        async with open_storage(proxy.url) as storage:
            await storage.beat(1)
            assert await storage.last_tick("job") is None
            proxy.silence()
            assert await storage.take_lease("job", 1, tick=5)
            assert await storage.last_tick("job") == 5
    assert clock.answers
    assert not any(clock.answers)


@pytest.mark.slow
@on_asyncio
@pytest.mark.parametrize("kind", ["postgresql", "pgbouncer", "mysql", "mysql9"])
@pytest.mark.parametrize("ends", [True, False], ids=["ends", "never ends"])
async def test_a_slow_statement_is_waited_for_until_its_deadline(kind, ends, server_of, clock):
    server = server_of(kind)
    url = server.new_database()
    name = url.rpartition("/")[2]
    async with open_storage(f"{url}?statement_deadline={1e6 if ends else SILENCE}") as storage:
        if url.startswith("postgresql"):
            blocker, lock = psycopg.connect(url), "LOCK TABLE runtime_leases"
            blocked = (
                "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() "
                "AND wait_event_type = 'Lock' AND query_start < now() - interval '0.1 s'"
            )
        else:
            blocker = pymysql.connect(
                host="127.0.0.1", port=server.port, user="root", database=name
            )
            lock = "LOCK TABLES runtime_leases WRITE"
            blocked = (
                "SELECT 1 FROM information_schema.processlist "
                "WHERE db = DATABASE() AND state LIKE 'Waiting for table%'"
            )

        def runs():
            if len(clock.answers) == 2:
                blocker.cursor().execute("COMMIT" if "postgresql" in url else "UNLOCK TABLES")
                return False
            return getattr(server, "behind", server).execute(blocked, name)

        with closing(blocker):
            blocker.cursor().execute(lock)
            clock.runs = runs
            if ends:
                assert await storage.last_tick("job") is None
                assert clock.answers == [True, True]
            else:
                with pytest.raises(StorageError, match="no answer came for 20 s"):
                    await storage.last_tick("job")
            clock.runs = lambda: False
        assert await storage.last_tick("job") is None


async def times_out(storage, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(redis_connection, "TIMEOUT", 0.05)
        with pytest.raises(StorageError, match="no answer came"):
            await storage.last_tick("job")


async def test_the_call_after_a_silence_of_redis_gets_a_new_connection(server_of, monkeypatch):
    with SilencingProxy(server_of("redis").new_database()) as proxy:
        async with open_storage(proxy.url) as storage:
            await storage.beat(1)
            proxy.silence()
            await times_out(storage, monkeypatch)
            assert await storage.take_lease("job", 1, tick=5)


async def test_storage_outlasts_a_redis_that_is_silent_to_new_connections_too(
    server_of, monkeypatch
):
    with SilencingProxy(server_of("redis").new_database()) as proxy:
        async with open_storage(proxy.url) as storage:
            proxy.silences_new_ones = True
            proxy.silence()
            for _ in range(3):
                await times_out(storage, monkeypatch)
            proxy.silences_new_ones = False
            assert await storage.last_tick("job") is None
