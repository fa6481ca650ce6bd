"""A connection to Redis, with its errors translated."""

import hashlib
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import cache, partial
from typing import Any
from urllib.parse import urlencode

import anyio
import coredis
from anyio.abc import TaskStatus
from coredis.exceptions import NoScriptError, RedisError
from coredis.retry import NoRetryPolicy

from runtime.concurrency.hosting import Host, hosted
from runtime.concurrency.wakeup import Wakeup
from runtime.errors import ClosedError, InvalidInputError, StorageError
from runtime.storage.addresses import Address, split_scheme, take_tls_mode

PREFIX = "runtime:"
TIMEOUT = 10.0
Value = str | bytes | int | float

_digest = cache(lambda script: hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest())


class RedisConnection:
    def __init__(self, make_client: "Callable[[], coredis.Redis[bytes]]", address: Address) -> None:
        self.client = make_client()
        self._make_client = make_client
        self._is_silent = False
        self._changed = Wakeup()
        self.name = f"Redis at {address!r}"
        self.closed = False
        self._address = address

    async def run(self, script: str, *arguments: Value, repeatable: bool = True) -> Any:
        """Run a Lua script, which names its own keys.

        If the connection is lost, a `repeatable` script is sent once more.
        """
        if self.closed:
            raise ClosedError
        client = self.client
        try:
            with anyio.fail_after(TIMEOUT):
                while self._is_silent:
                    await self._changed.wait()
                client = self.client
                try:
                    return await client.evalsha(_digest(script), args=arguments)
                except NoScriptError:
                    pass
                except coredis.exceptions.ConnectionError:
                    if not repeatable:
                        raise
                return await client.eval(script, args=arguments)
        except TimeoutError:
            if client is self.client:
                self._is_silent = True
                self._changed.notify()
            raise self.explain(TimeoutError("no answer came in time")) from None
        except (RedisError, OSError) as error:
            raise self.explain(error) from None

    async def keep_open(self, task_status: TaskStatus[None]) -> None:
        """Hold the client open, and replace it whenever a call on it times out.

        coredis would go on using a silent connection. Closing that one is not enough, since its
        pool loses a place for good each time that a call is cancelled while it connects.
        """
        async with anyio.create_task_group() as tasks:
            holder = await tasks.start(_hold, self.client)
            task_status.started()
            while True:
                while not self._is_silent:
                    await self._changed.wait()
                # The calls that are still on the old client get all their time.
                holder.deadline = anyio.current_time() + 2 * TIMEOUT
                client = self._make_client()
                holder = await tasks.start(_hold, client)
                self.client, self._is_silent = client, False
                self._changed.notify()

    def explain(self, error: BaseException) -> StorageError:
        if isinstance(error, StorageError):
            return error
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__
        if cause is not None:
            return StorageError(
                f"{self.name} has a certificate that was refused: "
                f"{cause.verify_message.rstrip('.')}. Use the host name that it was issued for, "
                "and name a private CA with ?ssl_ca_certs=FILE."
            )
        return StorageError(f"{self.name} reported an error: {self._address.redact(error)}.")


async def _hold(client: "coredis.Redis[bytes]", task_status: TaskStatus[anyio.CancelScope]) -> None:
    with anyio.CancelScope() as scope:
        async with client:
            task_status.started(scope)
            await anyio.sleep_forever()


def _for_coredis(url: str, address: Address) -> str:
    scheme, location = split_scheme(url)
    options = dict(address.options)
    asks_for_tls = take_tls_mode(options) not in (None, "disable", "allow", "prefer")
    uses_tls = asks_for_tls or scheme in ("rediss", "valkeys")
    # Left to itself, coredis accepts a certificate that was issued for any host.
    if uses_tls and options.get("ssl_cert_reqs") != "none":
        options.setdefault("ssl_check_hostname", "true")
    # coredis undoes percent-encoding in the query, but not in the login before the host.
    login = {"username": address.user, "password": address.password}
    options |= {name: value for name, value in login.items() if value}
    location = location.partition("#")[0].partition("?")[0].rpartition("@")[2]
    return f"{'rediss' if uses_tls else 'redis'}://{location}?{urlencode(options)}"


def connect(url: str) -> RedisConnection:
    """Make a connection, which works inside `async with connection.client`."""
    address = Address.parse(split_scheme(url)[1])
    make_client = partial(
        coredis.Redis.from_url,
        _for_coredis(url, address),
        # The client's own retries would run a script again whose answer was lost.
        retry_policy=NoRetryPolicy(),
        connect_timeout=TIMEOUT / 2,
        verify_version=False,
    )
    if len(address.servers) == 1 and (not address.database or address.database.isdecimal()):
        with suppress(ValueError, TypeError, KeyError):  # Their text can quote the URL.
            try:
                return RedisConnection(make_client, address)
            except OSError as error:
                raise StorageError(
                    f"Cannot load ssl_ca_certs, ssl_certfile or ssl_keyfile: {error}."
                ) from None
    raise InvalidInputError(
        "A Redis URL is redis://user:password@host:port/number, with one host. "
        "Its ssl_cert_reqs, if it has one, is required or none."
    )


@asynccontextmanager
async def open_connection(url: str) -> AsyncIterator[RedisConnection]:
    connection = connect(url)

    async def serve(host: Host[RedisConnection]) -> None:
        async with anyio.create_task_group() as tasks:
            await tasks.start(connection.keep_open)
            await host.serve(connection)
            connection.closed = True
            tasks.cancel_scope.cancel()

    async with hosted(serve):
        yield connection
