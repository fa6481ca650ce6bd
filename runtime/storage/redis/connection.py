"""A connection to Redis, with its errors translated."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any

import anyio
import coredis
from coredis.exceptions import NoScriptError, RedisError
from coredis.retry import NoRetryPolicy

from runtime.concurrency.hosting import Host, hosted
from runtime.errors import ClosedError, InvalidInputError, StorageError
from runtime.storage.addresses import Address

PREFIX = "runtime:"
TIMEOUT = 10.0
Value = str | bytes | int | float

_digest = cache(lambda script: hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest())


class RedisConnection:
    def __init__(self, client: "coredis.Redis[bytes]", address: Address) -> None:
        self.client = client
        self.name = f"Redis at {address!r}"
        self.closed = False
        self._address = address

    async def run(self, script: str, *arguments: Value, repeatable: bool = True) -> Any:
        """Run a Lua script, which names its own keys.

        If the connection is lost, a `repeatable` script is sent once more.
        """
        if self.closed:
            raise ClosedError
        try:
            with anyio.fail_after(TIMEOUT):
                try:
                    return await self.client.evalsha(_digest(script), args=arguments)
                except NoScriptError:
                    pass
                except coredis.exceptions.ConnectionError:
                    if not repeatable:
                        raise
                return await self.client.eval(script, args=arguments)
        except (RedisError, OSError) as error:
            raise self.explain(error) from None

    def explain(self, error: BaseException) -> StorageError:
        if isinstance(error, StorageError):
            return error
        return StorageError(f"{self.name} reported an error: {self._address.redact(error)}.")


def connect(url: str) -> RedisConnection:
    """Make a connection, which works inside `async with connection.client`."""
    address = Address.parse(url.partition("://")[2])
    if not address.database or address.database.isdecimal():
        with suppress(ValueError, TypeError):  # Their text can quote the URL.
            # The client's own retries would run a script again whose answer was lost.
            client = coredis.Redis.from_url(
                url, retry_policy=NoRetryPolicy(), connect_timeout=TIMEOUT / 2, verify_version=False
            )
            return RedisConnection(client, address)
    raise InvalidInputError("A Redis URL is redis://user:password@host:port/number.")


@asynccontextmanager
async def open_connection(url: str) -> AsyncIterator[RedisConnection]:
    connection = connect(url)

    async def serve(host: Host[RedisConnection]) -> None:
        async with connection.client:
            await host.serve(connection)
            connection.closed = True

    async with hosted(serve):
        yield connection
