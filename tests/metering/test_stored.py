"""Charges on every storage: added once, split, erased and exported."""

import sqlite3
import threading
from contextlib import closing
from datetime import date

import anyio
import pytest

from runtime import Agent, Charge, SessionKey, Usage, open_runtime
from runtime.metering.meter import AddCounts
from runtime.metering.report import ChargeQuery, report
from runtime.storage.base import LockedError
from runtime.storage.charges import CHARGES_PER_PAGE, ChargeRange
from runtime.storage.sql import charges as sql_charges
from runtime.storage.urls import open_storage
from runtime.testing import ScriptedModel
from runtime.transfer.documents import BadLineError
from runtime.values.charges import ChargeKey, Count, CountBatch, Figures
from tests.kit import session
from tests.transfer.kit import dump, load

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
everywhere = pytest.mark.parametrize(
    "database", ["memory", "sqlite", "postgresql", "mysql", "redis"]
)
KEY = SessionKey("acme", "u", "s", "c")


@pytest.fixture
async def storage(database, sqlite, server_of):
    url = {"memory": "memory://", "sqlite": sqlite}.get(database)
    async with open_storage(url or server_of(database).new_database()) as storage:
        yield storage


def count(user="ann", day="2027-01-15", tenant="acme", model="m", since=10):
    return Count(ChargeKey(tenant, user, day, model, "turn"), since, Figures(1, 2**30, 3, 1, 0, 2))


async def add(storage, process, number, *counts):
    await storage.commit(process, [AddCounts(KEY, CountBatch(process, number, counts))])


async def calls(storage, *by, tenant="acme", user=None, since=None, until=None):
    await storage.settle_charges(1000)
    rows = await report(storage.charges, ChargeQuery.parse(tenant, user, since, until, by))
    return [(*(getattr(row, name) for name in by), row.calls) for row in rows]


@everywhere
async def test_a_batch_is_added_once_however_often_and_late_it_comes(storage):
    for number in (1, 1, 2, 1):
        await add(storage, 2**62, number, count())
    assert await calls(storage) == [(2,)]
    await add(storage, 2**62, 2, count())
    await add(storage, 8, 1, count(), count(""))
    assert await calls(storage, "user") == [(None, 1), ("ann", 3)]
    assert await report(storage.charges, ChargeQuery.parse("acme", None, None, None, [])) == [
        Charge("acme", calls=4, usage=Usage(2**32, 12, 4), estimated=Usage(0, 8))
    ]
    day = ChargeRange.of(("acme", "ann"), named=True, since="2027-01-15", until="2027-01-15")
    assert await storage.spent(2**62, day) == (3 * (2**30 + 3), 2)


@everywhere
async def test_charges_are_split_and_selected_by_day_user_and_tenant(storage):
    odd = "%s '\\\"; é😀"
    days = [count(day=f"2027-01-{day}") for day in (14, 15, 16)]
    await add(storage, 1, 1, *days, count(odd, model=odd), count("ann2"), count(tenant="acme2"))
    middle = {"since": date(2027, 1, 15), "until": date(2027, 1, 15)}
    assert await calls(storage, tenant=None) == [(5,), (1,)]
    assert await calls(storage, tenant=None, **middle) == [(3,), (1,)]
    assert await calls(storage, "user", **middle) == [(odd, 1), ("ann", 1), ("ann2", 1)]
    assert await calls(storage, "model", "purpose") == [(odd, "turn", 1), ("m", "turn", 4)]
    assert await calls(storage, "day", user="ann", since=date(2027, 1, 15)) == [
        (date(2027, 1, 15), 1),
        (date(2027, 1, 16), 1),
    ]


@everywhere
async def test_a_late_count_does_not_bring_back_an_erased_name(storage):
    await add(storage, 1, 1, count("ann"), count("ann2"))
    await storage.settle_charges(1000)
    await add(storage, 1, 2, count("ann"))
    await storage.erase_charges(("acme", "ann"), 100)
    await add(storage, 2, 1, count("ann", since=99))
    assert await calls(storage, "user") == [(None, 3), ("ann2", 1)]
    await add(storage, 2, 2, count("ann", since=101))
    assert await calls(storage, "user") == [(None, 3), ("ann", 1), ("ann2", 1)]


@everywhere
async def test_more_than_a_page_is_read_exported_imported_once_and_erased(storage):
    users = CHARGES_PER_PAGE + 1
    await add(storage, 1, 1, *(count(f"u{number}") for number in range(users)))
    await add(storage, 1, 2, count(""))
    exported = await dump(storage)
    async with open_storage("memory://") as copy:
        for _ in range(2):
            await load(copy, exported)
        assert await dump(copy) == exported
        assert len(await calls(copy, "user")) == users + 1
    while await storage.erase_charges(("acme",), 100):
        pass
    await add(storage, 1, 3, count(since=99))
    assert await calls(storage, "user") == []
    await load(storage, exported)
    assert await dump(storage) == exported


@pytest.mark.parametrize("database", ["memory"])
async def test_an_export_with_a_missing_or_bad_charge_is_refused(storage):
    await add(storage, 1, 1, count())
    lines = (await dump(storage)).splitlines(keepends=True)
    with pytest.raises(BadLineError, match="counts 2 charges"):
        await load(storage, b"".join([lines[0], *lines[2:]]))
    with pytest.raises(BadLineError, match="calls"):
        await load(storage, b"".join(lines).replace(b'"calls":1', b'"calls":-1'))


@pytest.mark.parametrize("database", ["postgresql", "mysql"])
async def test_no_commit_waits_for_the_rows_of_a_tenants_charges(storage, monkeypatch):
    settle, holding, go = sql_charges.settle, threading.Event(), threading.Event()

    def settle_and_linger(connection, *arguments):
        monkeypatch.undo()
        settled = settle(connection, *arguments)
        connection.exec_driver_sql("SELECT 1")  # This sends the deferred updates.
        holding.set()
        while not go.wait(0.1):  # A server ends a transaction that is idle.
            connection.exec_driver_sql("SELECT 1")
        return settled

    await add(storage, 1, 1, count())
    monkeypatch.setattr(sql_charges, "settle", settle_and_linger)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(storage.settle_charges, 1000)
        assert await anyio.to_thread.run_sync(holding.wait, 60)
        try:
            for process in (1, 2):
                await add(storage, process, 2, count())
            storage._charges_limiter.total_tokens = 2  # As if from another process.
            with pytest.raises(LockedError):
                await storage.settle_charges(1000, wait=False)
        finally:
            go.set()
    assert await calls(storage) == [(3,)]


async def test_deleting_and_erasing_change_no_total_and_leave_no_name(sqlite, tmp_path):
    name, model = "Rumpelstiltskin", ScriptedModel(["a", "b", ["c", anyio.Event()]])
    async with (
        open_runtime(Agent(model), storage=sqlite) as here,
        open_runtime(Agent(model), storage=sqlite) as there,
    ):
        await session(here).send("q")
        await session(here, user=name).send("q")
        before = await here.charges("acme")
        await session(here).delete()
        async with there.scope("acme", name).complete_stream([{"role": "user", "content": "q"}]):
            await model.wait_for_calls(3)
            await here.erase_user("acme", name)
            assert await here.charges("acme") == before
        rows = await there.charges("acme", by=["user"])
        assert [(row.user, row.calls) for row in rows] == [(None, 2), ("u1", 1)]
    with closing(sqlite3.connect(tmp_path / "chats.db")) as db:
        assert db.execute("SELECT count(*) FROM runtime_erasures").fetchone() == (1,)
    assert not any(
        name.encode() in file.read_bytes() for file in tmp_path.glob("chats.db*") if file.is_file()
    )
