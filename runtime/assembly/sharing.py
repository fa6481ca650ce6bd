"""Start the parts that work through Redis."""

import hashlib
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from runtime.agent.caller import Switchboard
from runtime.agent.shared_limits import SharedLimits
from runtime.sessions.hot_tails import HotTails
from runtime.sessions.registry import SessionRegistry
from runtime.sessions.relay import Relay
from runtime.storage.addresses import Address
from runtime.storage.urls import needing
from runtime.values.errors import InvalidInputError

if TYPE_CHECKING:
    from runtime.storage.redis.front import Front

_PORTS = {"postgresql": 5432, "postgres": 5432, "mysql": 3306, "mariadb": 3306}


def is_redis(url: object) -> bool:
    return isinstance(url, str) and url.lower().startswith(("redis://", "rediss://"))


def make_front(storage: object, redis: str | None) -> "Front | None":
    """Connects to nothing yet."""
    if redis is None and not is_redis(storage):
        return None
    if redis is not None and not is_redis(redis):
        raise InvalidInputError("redis must be a URL such as 'redis://localhost:6379/0'.")
    with needing("redis"):
        from runtime.storage.redis.front import Front
    # The format of what is shared is part of its name, so releases that differ do not meet.
    name = ascii((1, _identify(str(storage)) if redis not in (None, storage) else None))
    return Front(redis or str(storage), hashlib.sha256(name.encode()).hexdigest()[:16])


def _identify(storage: str) -> object:
    """What tells this database from others, whoever logs in to it and however."""
    scheme, _, location = storage.partition("://")
    scheme = scheme.lower().partition("+")[0]
    if scheme == "sqlite":
        return socket.gethostname(), str(Path(location[1:]).expanduser().resolve())
    if scheme == "memory":
        return secrets.token_hex(8)
    address = Address.parse(location)
    # PostgreSQL's options can name a socket, a database or a schema.
    where = [address.options.get(name) for name in ("host", "port", "dbname", "options")]
    return address.host, address.port or _PORTS.get(scheme), address.database, where


@asynccontextmanager
async def sharing(
    front: "Front | None", registry: SessionRegistry, board: Switchboard, tails: bool
) -> AsyncIterator[None]:
    if front is None:
        yield
        return
    registry.relay = Relay(registry, front)
    limits = board.shared_limits = SharedLimits(front, registry.limits, board.pool.slots)
    async with registry.relay.serving(), anyio.create_task_group() as tasks:
        tasks.start_soon(limits.run)
        if tails:
            registry.hot_tails = HotTails(front)
            tasks.start_soon(registry.hot_tails.run)
        yield
        tasks.cancel_scope.cancel()
