"""Lends out connections to MCP servers: opens them on demand, bounds them and closes idle ones.

A connection is borrowed only for a list or a call, and never while the model thinks. It holds one
of `Places` from before it opens until its process has gone, on the account of the tenant that
opened it. Each tenant waits for a place in its own name, so a tenant that has used up its share
cannot keep others from a server that all would share.

Whoever waits has an idle connection closed for it: one of its own tenant, or of a tenant that
holds more.
"""

import logging
import math
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

import anyio

from runtime.actors.supervisor import Supervisor
from runtime.agent.mcp.connection import Connection
from runtime.agent.mcp.contract import UnavailableError
from runtime.agent.mcp.server import Address
from runtime.scheduler.places import Place, Places
from runtime.values.keys import SessionKey
from runtime.values.limits import Limits

logger = logging.getLogger("runtime")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 15.0
_MAX_OUTAGES = 10_000


@dataclass(slots=True)
class _Loan:
    place: Place
    borrowers: int = 0


class _Outage(NamedTuple):
    reason: str
    # Whether the server was silent, so that finding out again would hold a turn up.
    hangs: bool
    pause: float
    retry_at: float


class ConnectionPool:
    """`limit` names the field of `Limits` that bounds it."""

    def __init__(self, actors: Supervisor, limits: Limits, limit: str) -> None:
        self._actors = actors
        self._limit = limit
        # Room for a result's files in base64, and for its text.
        self._max_message_bytes = limits.max_total_attachment_bytes * 2 + limits.max_reply_bytes
        capacity = getattr(limits, limit)
        self._places = Places(capacity, capacity)
        # Every connection that has not ended, and those of them that take new borrowers.
        self._loans: dict[Connection, _Loan] = {}
        self._usable: dict[Address, Connection] = {}
        # In the order of their last use.
        self._idle: dict[Connection, None] = {}
        self._waiting: dict[Address, dict[Place, anyio.CancelScope]] = {}
        self._outages: dict[Address, _Outage] = {}

    @asynccontextmanager
    async def borrow(
        self, address: Address, key: SessionKey, *, insist: bool
    ) -> AsyncIterator[Connection]:
        """Lend a connection, which may still be opening, or raise `UnavailableError`.

        Unless the borrower insists, a server that has just failed is not tried, and one that hung
        is tried without waiting for the outcome.
        """
        outage = None if insist else self._outage_of(address)
        if outage and anyio.current_time() < outage.retry_at:
            raise UnavailableError(outage.reason)
        connection = self._find(address) or await self._open(address, key)
        loan = self._loans[connection]
        loan.borrowers += 1
        self._idle.pop(connection, None)
        connection.close_at(math.inf)
        try:
            if outage and outage.hangs:
                raise UnavailableError(outage.reason)
            yield connection
        finally:
            loan.borrowers -= 1
            if not loan.borrowers and connection in self._loans:
                self._rest(connection)

    def _outage_of(self, address: Address) -> _Outage | None:
        if (connection := self._usable.get(address)) and connection.has_opened:
            self._outages.pop(address, None)
        return self._outages.get(address)

    def _find(self, address: Address) -> Connection | None:
        connection = self._usable.get(address)
        return None if connection is None or connection.is_closing else connection

    async def _open(self, address: Address, key: SessionKey) -> Connection:
        """Open a connection once there is a place, unless someone else does so first."""
        deadline = anyio.current_time() + address.connect_timeout
        place = self._places.request(key.tenant, key.user)
        try:
            while not (found := self._find(address)) and not place.granted.is_set():
                if anyio.current_time() >= deadline:
                    reason = f"No connection came free in time. Raise Limits.{self._limit}."
                    logger.warning("The MCP server %s is left out: %s", address.label, reason)
                    raise UnavailableError(reason)
                await self._wait_for_place(address, place, deadline)
            connection = found or Connection(
                self._actors, address, self._max_message_bytes, self._retire, self._forget
            )
        except BaseException:
            self._places.release(place)
            raise
        if found:
            self._places.release(place)
            return found
        self._usable[address], self._loans[connection] = connection, _Loan(place)
        for scope in self._waiting.get(address, {}).values():
            scope.cancel()
        return connection

    async def _wait_for_place(self, address: Address, place: Place, deadline: float) -> None:
        waiting = self._waiting.setdefault(address, {})
        try:
            with anyio.CancelScope(deadline=deadline) as waiting[place]:
                self._make_room()
                await place.granted.wait()
        finally:
            del waiting[place]
            if not waiting:
                del self._waiting[address]

    def _rest(self, connection: Connection) -> None:
        if connection.failure is not None:
            connection.close()
            return
        self._idle[connection] = None
        connection.close_at(anyio.current_time() + connection.address.idle_timeout)
        self._make_room()

    def _make_room(self) -> None:
        if not (self._idle and self._waiting):
            return
        unserved = [
            places
            for places in self._waiting.values()
            if not any(place.granted.is_set() for place in places)
        ]
        needed = len(unserved) - sum(connection.is_closing for connection in self._loans)
        tenants = {place.tenant for places in unserved for place in places}
        held = Counter(loan.place.tenant for loan in self._loans.values())
        fewest = min((held[tenant] for tenant in tenants), default=0)
        owners = {each: self._loans[each].place.tenant for each in self._idle}
        for connection in sorted(owners, key=lambda each: -held[owners[each]]):
            owner = owners[connection]
            if needed > 0 and (owner in tenants or held[owner] > fewest):
                needed -= 1
                del self._idle[connection]
                connection.close()

    def _retire(self, connection: Connection) -> None:
        address, reason = connection.address, connection.failure or ""
        logger.warning("The MCP server %s failed: %s", address.label, reason)
        last = self._outages.pop(address, None)
        # A connection that was lost says little about the next, which is tried at once.
        if not connection.has_opened:
            pause = min(2 * last.pause, _LONGEST_PAUSE) if last else _FIRST_PAUSE
            retry_at = anyio.current_time() + pause
            self._outages[address] = _Outage(reason, connection.has_timed_out, pause, retry_at)
            if len(self._outages) > _MAX_OUTAGES:
                del self._outages[next(iter(self._outages))]
        self._withdraw(connection)
        if not self._loans[connection].borrowers:
            connection.close()

    def _withdraw(self, connection: Connection) -> None:
        self._idle.pop(connection, None)
        if self._usable.get(connection.address) is connection:
            del self._usable[connection.address]
            if connection.has_opened:
                self._outages.pop(connection.address, None)

    def _forget(self, connection: Connection) -> None:
        self._withdraw(connection)
        self._places.release(self._loans.pop(connection).place)
        self._make_room()
