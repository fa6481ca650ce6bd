"""The handle of an open runtime."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import date, datetime

from anyio.from_thread import BlockingPortal

from runtime.actors.supervisor import ActorStatistics, Supervisor
from runtime.errors import InvalidInputError
from runtime.metering.report import ChargeQuery, report
from runtime.pool.pool import TaskPool
from runtime.recall.finder import RecallStatistics
from runtime.scheduler.plans import as_given
from runtime.scheduler.statistics import PoolStatistics
from runtime.sessions.parts import Parts
from runtime.sessions.registry import RegistryStatistics
from runtime.sessions.scanning import SessionKeys, SessionPages, WaitingTurn, WaitingTurns, erase
from runtime.sessions.scope import Scope
from runtime.storage.base import Scan
from runtime.storage.group_commit import StorageStatistics
from runtime.storage.writes import Inspect
from runtime.validation import check_time
from runtime.values.charges import Charge, QuotaStatus
from runtime.values.keys import SessionKey, check_part
from runtime.values.limits import Limits
from runtime.values.messages import Usage
from runtime.values.observing import Operation
from runtime.values.records import to_stamp
from runtime.workers.calls import WorkerStatistics

_PROBE = SessionKey("(readiness)", "(readiness)", "default", "(readiness)")


@dataclass(frozen=True, slots=True)
class Statistics:
    """A snapshot of one runtime's parts."""

    pool: PoolStatistics
    registry: RegistryStatistics
    actors: ActorStatistics
    storage: StorageStatistics
    recall: RecallStatistics
    workers: WorkerStatistics = field(default_factory=WorkerStatistics)


def _owner(tenant: str, user: str | None) -> tuple[str, ...]:
    return (check_part("tenant", tenant), *(() if user is None else (check_part("user", user),)))


def _owner_or_all(tenant: str | None, user: str | None) -> tuple[str, ...]:
    if tenant is None and user is not None:
        raise InvalidInputError("user needs tenant, since each tenant names its own users.")
    return () if tenant is None else _owner(tenant, user)


class Runtime:
    """What `open_runtime` gives."""

    def __init__(
        self, parts: Parts, pool: TaskPool, actors: Supervisor, portal: BlockingPortal
    ) -> None:
        self._parts = parts
        self._services = parts.services
        self._pool = pool
        self._actors = actors
        self._portal = portal

    @property
    def limits(self) -> Limits:
        """The limits that the runtime was opened with."""
        return as_given(self._services.limits)

    @property
    def pool(self) -> TaskPool:
        """The pool that runs the turns' model calls. Your own tasks share its slots."""
        return self._pool

    @property
    def actors(self) -> Supervisor:
        """Spawns actors, which stop before the pool and storage do."""
        return self._actors

    @property
    def portal(self) -> BlockingPortal:
        """The way in for other threads: `rt.portal.call(chat.send, "Hello")`."""
        return self._portal

    def scope(self, tenant: str, user: str, source: str = "default") -> Scope:
        """Act as a user. `tenant` and `user` must come from your own authentication."""
        return Scope(self._parts, tenant, user, source)

    def observe(self, operation: Operation) -> AbstractContextManager[None]:
        """Have observers see the first turn or `complete` that begins in a `with` as `operation`.

        It gives a route of your own a name. If nothing begins inside, the operation was refused.
        """
        if not isinstance(operation, Operation):
            raise InvalidInputError(f"Pass an Operation, not {type(operation).__name__}.")
        self._services.check_thread()
        return self._services.observers.announce(operation)

    def session_keys(
        self,
        tenant: str | None = None,
        user: str | None = None,
        *,
        updated_since: datetime | None = None,
    ) -> AsyncIterator[SessionKey]:
        """Give the key of every stored session, in order. It is for jobs, not for requests.

        With `updated_since`, give only those in which a turn began or ended then or later.
        """
        scan = Scan(_owner_or_all(tenant, user))
        if updated_since is not None:
            since = to_stamp(check_time("updated_since", updated_since))
            scan = scan._replace(updated_since=since)
        return SessionKeys(SessionPages(self._services, scan))

    def waiting_turns(
        self, tenant: str | None = None, user: str | None = None, *, after: SessionKey | None = None
    ) -> AsyncIterator[WaitingTurn]:
        """Give the turns that wait for a decision: all of them, a tenant's, or one user's.

        They come in order of key, from the one past `after`, whichever process left them waiting.
        """
        if after is not None and not isinstance(after, SessionKey):
            raise InvalidInputError(f"after must be a SessionKey, not {type(after).__name__}.")
        return WaitingTurns(self._services, _owner_or_all(tenant, user), after)

    def begin_shutdown(self) -> None:
        """Refuse new turns and hand over those that can resume, as leaving the runtime does.

        Call it before you stop the tasks that wait for turns, such as a server's requests. From
        then on, a caller that leaves does not cancel a turn that can go on elsewhere.
        """
        self._parts.registry.begin_closing()

    async def usage(self, tenant: str, user: str | None = None) -> Usage:
        """Total the tokens of the stored turns of a tenant, or of one of its users."""
        owner = _owner(tenant, user)
        return await self._services.reader(owner).usage(owner)

    async def charges(
        self,
        tenant: str | None = None,
        user: str | None = None,
        *,
        since: date | None = None,
        until: date | None = None,
        by: Sequence[str] = (),
    ) -> list[Charge]:
        """Total every model call of a tenant, of one of its users, or of each tenant.

        `since` and `until` are UTC days, and both are included. `by` splits a tenant's row by any
        of "user", "day", "model" and "purpose", and the rows come in that order.
        """
        query, services = ChargeQuery.parse(tenant, user, since, until, by), self._services
        reader, storage = services.reader(query.owner), services.storage
        await services.resources.meter.settle()
        return await report(lambda wanted: reader.run(storage.charges, wanted), query)

    async def quota(self, tenant: str, user: str | None = None) -> QuotaStatus | None:
        """Say how much of its quota a tenant, or one of its users, has used. None if it has none.

        It is the figure that turns are checked against, so it can lag other processes by seconds.
        """
        _owner(tenant, user)
        self._parts.registry.check_open()
        return await self._services.resources.quotas.status(tenant, user)

    async def erase_user(self, tenant: str, user: str) -> int:
        """Delete all of a user's sessions and summaries. Return the number of sessions.

        The user's name leaves the charges, and the tenant's totals stay.
        """
        return await erase(self._services, (check_part("tenant", tenant), check_part("user", user)))

    async def erase_tenant(self, tenant: str) -> int:
        """Delete all of a tenant's sessions, summaries and charges. Return how many sessions."""
        return await erase(self._services, (check_part("tenant", tenant),))

    async def check_storage(self) -> None:
        """Raise `StorageError` unless storage takes this process's writes. It is for probes."""
        services = self._services
        await services.submit(Inspect(_PROBE)).wait()
        # That commit changed nothing, so a full disk would have let it pass. A beat writes a row.
        await services.storage.beat(services.process, services.limits.max_silence)

    def statistics(self) -> Statistics:
        """Take a snapshot of this process. It reads no storage."""
        return Statistics(
            self._pool.statistics(),
            self._parts.registry.statistics(),
            self._actors.statistics(),
            self._services.commits.statistics(),
            self._parts.finder.statistics(),
            self._services.resources.workers.statistics(),
        )
