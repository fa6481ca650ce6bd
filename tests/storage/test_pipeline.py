"""A commit's statements share round trips, and are as safe as if each went alone."""

import multiprocessing
from contextlib import contextmanager

import pytest
from sqlalchemy import select

from benchmarks.processes import Meter, counting_proxy
from runtime import Agent, StorageError, open_runtime
from runtime.storage.base import RolledBackError
from runtime.storage.session_writes import Append
from runtime.storage.sql import batch, pipeline
from runtime.storage.sql.schema import leases
from runtime.storage.urls import open_storage
from runtime.testing import ScriptedModel
from runtime.values.keys import SessionKey
from runtime.values.messages import PromptMessage, Role
from runtime.values.records import NewMessage

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

on_servers = pytest.mark.parametrize("kind", ["postgresql", "pgbouncer", "mysql"])
TRIPS_A_COMMIT = {"postgresql": 2, "pgbouncer": 2, "mysql": 3}
# Text that would end a statement, or be taken for a placeholder, if it were not escaped.
AWKWARD = "%s %(name)s %% '\\;COMMIT"


def key(name):
    return SessionKey("t", "u", "s", name)


def append(name):
    return Append(key(name), [NewMessage(PromptMessage(Role.USER, AWKWARD), None, None)], 0)


@contextmanager
def counted(server):
    """Give a new database's URL, and the count of round trips that are made to it."""
    meter = Meter(multiprocessing)
    with counting_proxy(server.port, meter) as port:
        yield server.new_database().replace(f":{server.port}/", f":{port}/"), meter.trips


def after_save(monkeypatch, action):
    """Call `action` with the connection of the next commit, just before it ends."""
    save, actions = batch.save, [action]

    def save_and_act(connection, *arguments):
        notified = save(connection, *arguments)
        if actions:
            actions.pop()(connection)
        return notified

    monkeypatch.setattr(batch, "save", save_and_act)


@on_servers
@pytest.mark.parametrize("resume", [False, True])
async def test_a_lone_turn_makes_only_the_trips_of_its_two_commits(kind, resume, server_of):
    async def trips_of(name, **options):
        before = trips.value
        await rt.scope("t", "u").session(name).send("q", **options)
        return trips.value - before

    with counted(server_of(kind)) as (url, trips):
        async with open_runtime(Agent(ScriptedModel("a")), storage=url, resume=resume) as rt:
            first = [await trips_of(name) for name in "abcdefgh"]
            warm = [await trips_of(name) for name in "abcdefgh"]
            with_id = [await trips_of(name, request_id="r") for name in "abcdefgh"]
    # Heartbeats and polls go by the clock, and can only add to a turn's count.
    assert [min(first), min(warm), min(with_id)] == [2 * TRIPS_A_COMMIT[kind]] * 3


@on_servers
async def test_many_sessions_and_one_more_statement_add_no_trip(kind, server_of, monkeypatch):
    lease = {"name": AWKWARD, "tick": 5}
    with counted(server_of(kind)) as (url, trips):
        async with open_storage(url) as storage:
            await storage.commit(1, [append(name) for name in "abc"])
            after_save(monkeypatch, lambda link: pipeline.defer(link, leases.insert(), lease))
            before = trips.value
            outcomes = await storage.commit(1, [append(name) for name in "abcdef"])
            assert trips.value - before == TRIPS_A_COMMIT[kind]
            assert await storage.last_tick(AWKWARD) == 5
            (turn,) = await storage.turns(outcomes[-1].session.id, 1, 1)
            assert turn.messages[0].content.text == AWKWARD


@on_servers
async def test_a_query_sees_the_statements_deferred_before_it(kind, server_of, monkeypatch):
    def write_and_read(connection):
        pipeline.defer(connection, leases.insert(), {"name": "job", "tick": 5})
        seen.append(connection.scalar(select(leases.c.tick)))

    seen = []
    after_save(monkeypatch, write_and_read)
    async with open_storage(server_of(kind).new_database()) as storage:
        await storage.commit(1, [append("a")])
    assert seen == [5]


@on_servers
async def test_a_statement_that_fails_beside_the_commit_stores_nothing(
    kind, server_of, monkeypatch
):
    too_large = {"name": "job", "process": 2**70}
    after_save(monkeypatch, lambda link: pipeline.defer(link, leases.insert(), too_large))
    async with open_storage(server_of(kind).new_database()) as storage:
        with pytest.raises(RolledBackError):
            await storage.commit(1, [append("a")])
        await storage.commit(1, [append("b")])  # On the same connection.
        assert await storage.session(key("a")) is None


async def test_saves_whose_commit_got_no_answer_are_not_made_twice(server_of, monkeypatch):
    exchange = pipeline._exchange

    def lose_the_answer(cursor, text):
        answers = exchange(cursor, text)
        if text.endswith("COMMIT"):
            cursor.connection.close()
            cursor.execute("SELECT 1")
        return answers

    async with open_storage(server_of("postgresql").new_database()) as storage:
        monkeypatch.setattr(pipeline, "_exchange", lose_the_answer)
        with pytest.raises(StorageError) as failure:
            await storage.commit(1, [append("a")])
        assert not isinstance(failure.value, RolledBackError)
        assert (await storage.session(key("a"))).last_turn == 1


async def test_a_transaction_that_postgresql_ended_as_idle_runs_again(server_of, monkeypatch):
    def pause(connection):
        backend = connection.connection.dbapi_connection.info.backend_pid
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 1")
        while server.execute(f"SELECT 1 FROM pg_stat_activity WHERE pid = {backend}"):
            pass
        pipeline.defer(connection, leases.delete())

    server = server_of("postgresql")
    after_save(monkeypatch, pause)
    async with open_storage(server.new_database()) as storage:
        await storage.commit(1, [append("a")])
        assert (await storage.session(key("a"))).last_turn == 1
