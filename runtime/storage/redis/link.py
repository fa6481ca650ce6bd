"""A connection to Redis, with its errors translated."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import anyio
import coredis
from coredis.exceptions import NoScriptError, RedisError
from coredis.retry import NoRetryPolicy

from runtime.storage.addresses import Address
from runtime.values.errors import ClosedError, InvalidInputError, StorageError
from runtime.values.hosting import Host, hosted

PREFIX = "runtime:"
TIMEOUT = 10.0
Value = str | bytes | int | float

_digest = cache(lambda script: hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest())


class Link:
    def __init__(self, client: "coredis.Redis[bytes]", address: Address) -> None:
        self.client = client
        self.name = f"Redis at {address!r}"
        self.closed = False
        self._address = address

    async def run(self, script: str, *arguments: Value, repeatable: bool = True) -> Any:
        """Run a Lua script, which names its own keys. A lost answer repeats only a safe one."""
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
        return StorageError(f"{self.name} reported an error: {self._address.redact(error)}.")


@asynccontextmanager
async def open_link(url: str) -> AsyncIterator[Link]:
    address = Address.parse(url.partition("://")[2])
    if address.database and not address.database.isdecimal():
        raise InvalidInputError("A Redis URL is redis://user:password@host:port/number.")

    async def serve(host: Host[Link]) -> None:
        # The client's own retries would run a script again whose answer was lost.
        client = coredis.Redis.from_url(
            url, retry_policy=NoRetryPolicy(), connect_timeout=TIMEOUT / 2, verify_version=False
        )
        async with client:
            link = Link(client, address)
            await host.serve(link)
            link.closed = True

    async with hosted(serve) as link:
        yield link
