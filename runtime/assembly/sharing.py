"""Start the parts that work through Redis."""

import hashlib
import secrets
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from runtime.agent.call_limits import CallLimits, LocalLimits
from runtime.agent.shared_limits import SharedLimits
from runtime.errors import InvalidInputError
from runtime.scheduler.slots import Slots
from runtime.sessions.relay import Relay
from runtime.sessions.run import TurnRun
from runtime.sessions.services import Services
from runtime.storage.addresses import REDIS_SCHEMES, Address, split_scheme
from runtime.storage.urls import needing
from runtime.values.limits import Limits
from runtime.values.records import Claim

if TYPE_CHECKING:
    from runtime.storage.redis.sidecar import RedisSidecar

_PORTS = {"postgresql": 5432, "postgres": 5432, "mysql": 3306, "mariadb": 3306}


def is_redis(url: object) -> bool:
    return split_scheme(url)[0] in REDIS_SCHEMES


def make_sidecar(storage: object, redis: str | None) -> "RedisSidecar | None":
    """Connects to nothing yet."""
    if redis is None and not is_redis(storage):
        return None
    if redis is not None and not is_redis(redis):
        raise InvalidInputError("redis must be a URL such as 'redis://localhost:6379/0'.")
    with needing("redis"):
        from runtime.storage.redis.sidecar import RedisSidecar
    # The format of what is shared is part of its name, so releases that differ do not meet.
    name = ascii((1, _identify(str(storage)) if redis not in (None, storage) else None))
    return RedisSidecar(redis or str(storage), hashlib.sha256(name.encode()).hexdigest()[:16])


def _identify(storage: str) -> object:
    """What tells this database from others, whoever logs in to it and however."""
    scheme, location = split_scheme(storage)
    if scheme == "sqlite":
        return socket.gethostname(), str(Path(location[1:]).expanduser().resolve())
    if scheme == "memory":
        return secrets.token_hex(8)
    address = Address.parse(location)
    # PostgreSQL's options can name a socket, a database or a schema.
    where = [address.options.get(name) for name in ("host", "port", "dbname", "options")]
    host = ",".join(each.host or "" for each in address.servers) or None
    ports = [each.port or _PORTS.get(scheme) for each in address.servers]
    return host, ports[0] if len(set(ports)) == 1 else ports, address.database, where


@asynccontextmanager
async def open_call_limits(
    sidecar: "RedisSidecar | None", limits: Limits, slots: Slots
) -> AsyncIterator[CallLimits]:
    """Give the limits on model calls: those shared through Redis if there is one."""
    if sidecar is None:
        yield LocalLimits(slots)
        return
    shared = SharedLimits(sidecar, limits, slots)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(shared.run)
        yield shared
        tasks.cancel_scope.cancel()


@asynccontextmanager
async def open_relay(
    sidecar: "RedisSidecar | None", services: Services, runs: Mapping[Claim, TurnRun]
) -> AsyncIterator[Relay | None]:
    if sidecar is None:
        yield None
        return
    async with anyio.create_task_group() as tasks:
        relay = Relay(sidecar, services.commits, runs, tasks)
        async with relay.serving():
            yield relay
        tasks.cancel_scope.cancel()
