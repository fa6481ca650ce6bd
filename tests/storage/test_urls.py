"""The URLs that hosted databases hand out."""

import pytest

from runtime import Agent, InvalidInputError, StorageError, open_runtime
from runtime.assembly.sharing import is_redis
from runtime.storage.addresses import Address, take_tls_mode
from runtime.storage.sql.mysql import Mysql
from runtime.storage.sql.postgresql import Postgresql
from runtime.testing import ScriptedModel
from tests import databases
from tests.kit import session, texts

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def runtime(url, script="a", **options):
    return open_runtime(Agent(ScriptedModel(script)), storage=url, **options)


async def send(url, **options):
    async with runtime(url, **options) as rt:
        await session(rt).send("q")
        return texts(await session(rt).history())


def test_each_of_several_hosts_has_its_own_port():
    address = Address.parse("app:a,b%40c@one,[::1]:6,two:7/db?x=y")
    assert address.servers == (("one", None), ("::1", 6), ("two", 7))
    assert address[1:] == ("app", "a,b@c", "db", {"x": "y"})


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({}, None),
        ({"ssl": "true"}, "require"),
        ({"ssl": "false"}, "disable"),
        ({"ssl-mode": "VERIFY_IDENTITY"}, "verify-full"),
        ({"ssl": "1", "sslmode": "require"}, "require"),
        ({"ssl": "true", "sslmode": "verify-full"}, "verify-full"),
    ],
)
def test_tls_can_be_asked_for_in_any_drivers_words(options, mode):
    assert take_tls_mode(dict(options)) == mode


@pytest.mark.parametrize("scheme", databases.KINDS)
@pytest.mark.parametrize("query", ["ssl=maybe", "ssl=true&sslmode=disable"])
async def test_an_unclear_request_for_tls_is_refused(scheme, query):
    with databases.reserved_port() as port, pytest.raises(InvalidInputError, match="ssl option"):
        await send(f"{scheme}://127.0.0.1:{port}/0?{query}")


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
async def test_ssl_require_refuses_a_server_without_tls(kind, server_of):
    with pytest.raises(StorageError, match="SSL"):
        await send(f"{server_of(kind).new_database()}?ssl=require")


async def test_ssl_require_reaches_a_postgresql_that_demands_tls(server_of):
    server = server_of("pgbouncer")
    url = server.new_database()
    assert await send(f"{url}?ssl=require") == ["q", "a"]
    assert len(await send(f"{url}?ssl=verify-full&sslrootcert={server.folder}/cert")) == 4
    with pytest.raises(StorageError, match="SSL required"):
        await send(f"{url}?ssl=disable")


async def test_ssl_require_reaches_a_mysql_that_demands_tls(server_of):
    server = server_of("mysql9")
    server.execute("CREATE USER secure IDENTIFIED BY 'hunter2' REQUIRE SSL")
    server.execute("GRANT ALL ON *.* TO secure")
    url = server.new_database().replace("root@", "secure:hunter2@")
    assert await send(f"{url}?ssl=require") == ["q", "a"]
    # The certificate that MySQL makes for itself names no host.
    ca = f"ssl_ca={server.folder}/data/ca.pem"
    assert len(await send(f"{url}?ssl-mode=VERIFY_CA&{ca}")) == 4
    for refused in ("ssl=disable", "ssl=verify-full", ca):
        with pytest.raises(StorageError):
            await send(f"{url}?{refused}")


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
async def test_a_host_that_is_down_is_passed_over(kind, server_of):
    url = server_of(kind).new_database()
    with databases.reserved_port() as down:
        assert await send(url.replace("@", f"@127.0.0.1:{down},")) == ["q", "a"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
async def test_a_host_that_is_read_only_is_passed_over(kind, server_of):
    url = server_of(kind).new_database()
    name = url.rpartition("/")[2]
    with databases.running(kind) as replica:
        replica.execute(f"CREATE DATABASE {name}")
        replica.execute(
            f"ALTER DATABASE {name} SET default_transaction_read_only = on"
            if kind == "postgresql"
            else "SET GLOBAL read_only = 1"
        )
        await send(url.replace("@", f"@127.0.0.1:{replica.port},"))
    assert await send(url) == ["q", "a", "q", "a"]


async def test_redis_takes_one_host():
    with (
        databases.reserved_port() as port,
        pytest.raises(InvalidInputError, match="with one host"),
    ):
        await send(f"redis://127.0.0.1:{port},127.0.0.1:{port}/0")


async def test_valkey_is_another_name_for_redis(server_of, sqlite, caplog):
    url = server_of("redis").new_database()
    valkey = url.replace("redis://", "valkey://")
    await send(valkey)
    assert await send(url) == ["q", "a", "q", "a"]
    assert is_redis(valkey)
    assert await send(sqlite, redis=valkey) == ["q", "a"]
    assert not caplog.text


@pytest.fixture
def tls_redis(request, server_of):
    """A Redis with a password, whose certificate is for the subject in the parameter."""
    server_of("redis")  # To skip the test if Redis is not installed.
    with databases.running("redis") as server, databases.reserved_port() as port:
        certificate = server.make_certificate(request.param)
        server.execute("ACL SETUSER app on >p@ss+/ allkeys allcommands")
        tls = f"tls-cert-file cert tls-key-file key tls-auth-clients no tls-port {port}"
        assert server.execute(f"CONFIG SET {tls}") == "+OK\r\n"
        yield server, f"app:p%40ss+%2F@127.0.0.1:{port}/0?ssl_ca_certs={certificate}"


@pytest.mark.parametrize("tls_redis", ["IP:127.0.0.1"], indirect=True)
async def test_redis_is_reached_over_tls(tls_redis):
    _, location = tls_redis
    for url in (f"rediss://{location}", f"valkeys://{location}", f"redis://{location}&ssl=require"):
        assert (await send(url))[-2:] == ["q", "a"]
    with pytest.raises(StorageError, match="certificate that was refused"):
        await send(f"rediss://{location.partition('?')[0]}")


@pytest.mark.parametrize("tls_redis", ["DNS:another.invalid"], indirect=True)
async def test_rediss_sends_no_password_to_a_server_with_another_hosts_certificate(
    tls_redis, sqlite, caplog
):
    server, location = tls_redis
    with pytest.raises(StorageError, match=r"certificate that was refused.*mismatch"):
        await send(f"rediss://{location}")
    await send(sqlite, redis=f"rediss://{location}")
    commands = server.execute("INFO commandstats")
    assert "cmdstat_config" in commands
    assert not any(f"cmdstat_{login}" in commands for login in ("hello", "auth"))
    for waiver in ("ssl_check_hostname=false", "ssl_cert_reqs=none"):
        assert (await send(f"rediss://{location}&{waiver}"))[-2:] == ["q", "a"]


async def test_nothing_outlasts_a_transaction_behind_pgbouncer(server_of):
    server = server_of("pgbouncer")
    url = server.new_database()
    async with runtime(url) as one, runtime(url) as two:
        # psycopg would prepare a statement at its sixth use.
        for rt in [one, two] * 7:
            await session(rt).send("q")
        assert len(await session(one).history()) == 28
        for _ in range(6):  # Twice round the pool.
            left_behind = server.execute(
                "SELECT name FROM pg_prepared_statements UNION SELECT pg_listening_channels() "
                "UNION SELECT name FROM pg_settings WHERE name = 'lock_timeout' AND setting <> '0'",
                url.rpartition("/")[2],
            )
            assert left_behind == []


@pytest.mark.parametrize(
    ("kind", "query", "listens"),
    [("postgresql", "", True), ("postgresql", "?pgbouncer=true", False), ("pgbouncer", "", False)],
)
def test_a_write_has_its_time_limits_with_or_without_a_pooler(kind, query, listens, server_of):
    database = Postgresql(server_of(kind).new_database().partition("://")[2] + query)
    with database.writer.connect() as connection:
        database.begin(connection)
        limit = connection.exec_driver_sql("SHOW idle_in_transaction_session_timeout").scalar()
    database.dispose()
    assert (limit, database.wakes_waiters) == ("5s", listens)


def test_a_migration_on_mysql_takes_the_lock_that_the_release_takes(server_of):
    server = server_of("mysql")
    location = server.new_database().partition("://")[2]
    database = Mysql(location)
    with database.writer.connect() as connection, database.migrating(connection):
        is_free = server.execute(
            "SELECT IS_FREE_LOCK(CONCAT('runtime_', MD5(DATABASE())))", location.rpartition("/")[2]
        )
    database.dispose()
    assert is_free == ((0,),)
