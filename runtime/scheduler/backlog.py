"""A request for a slot, and the order of one tenant's waiting requests.

Higher priorities go first, and the users of one priority are served in rotation.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from runtime.scheduler.rates import Limiter
from runtime.scheduler.shares import Account
from runtime.values.limits import Priority

# Work that has waited this many seconds is overdue, and gets one in every few of its tenant's
# slots. If it went first outright, an old batch would hold up all urgent work.
_OVERDUE_AFTER = 5.0
_OVERDUE_EVERY = 4

_RANKS = {priority: rank for rank, priority in enumerate(Priority)}


class RequestState(Enum):
    """A request moves only forward through these, and can skip either of the first two."""

    WAITING = auto()
    RUNNING = auto()
    ENDED = auto()


@dataclass(slots=True, eq=False)
class SlotRequest:
    """One request for a slot, from when it is made until it is released.

    It is a model call if it has an `endpoint`. `accounts` are where its running time is charged. A
    request that did not have to wait has none, since it took nothing from anyone.
    """

    tenant: Limiter
    user: str
    priority: Priority
    endpoint: Limiter | None
    tokens: int
    asked_at: float
    on_grant: Callable[[], object] | None = None
    state: RequestState = RequestState.WAITING
    started_at: float = 0.0
    throttled: bool = False
    accounts: tuple[Account, ...] = ()

    def stop_charging(self, now: float) -> None:
        """Stop counting this request's time toward its tenant's share."""
        for account in self.accounts:
            account.shares.stop(account, now)
        self.accounts = ()


class _UserQueues:
    """The requests of one priority for one endpoint. Ordered dicts make any removal cheap."""

    __slots__ = ("served", "users")

    def __init__(self) -> None:
        self.users: OrderedDict[str, OrderedDict[SlotRequest, None]] = OrderedDict()
        self.served = 0

    def first(self) -> SlotRequest:
        """Return the oldest request of the user who is next."""
        return next(iter(next(iter(self.users.values()))))


class Backlog:
    """One tenant's waiting requests.

    All the requests for one endpoint can be parked in one step, which hides them from `first`. The
    endpoint None stands for work that is not a model call.
    """

    __slots__ = (
        "_by_endpoint",
        "_ready",
        "_serial",
        "_served_at",
        "_served_since_overdue",
        "missed_since",
    )

    def __init__(self) -> None:
        self._by_endpoint: dict[Limiter | None, dict[int, _UserQueues]] = {}
        # The queues that are not parked, by kind. A kind is a priority's rank, and whether the
        # requests are model calls, to which the tenant's rate limits apply.
        self._ready: dict[tuple[int, bool], OrderedDict[_UserQueues, None]] = {}
        self._served_at: dict[tuple[int, bool], int] = {}
        self._serial = 0
        self._served_since_overdue = 0
        # For each endpoint, since when the tenant's own limits have made it miss every opening
        # there.
        self.missed_since: dict[Limiter, float] = {}

    def __bool__(self) -> bool:
        return bool(self._by_endpoint)

    def wants(self, endpoint: Limiter | None) -> bool:
        """Whether any request waits for the endpoint, parked or not."""
        return endpoint in self._by_endpoint

    def add(self, request: SlotRequest) -> None:
        """Queue a request. If it is the first of its endpoint and priority, it starts parked."""
        by_rank = self._by_endpoint.setdefault(request.endpoint, {})
        rank = _RANKS[request.priority]
        queues = by_rank.get(rank) or by_rank.setdefault(rank, _UserQueues())
        if request.user not in queues.users:
            queues.users[request.user] = OrderedDict()
        queues.users[request.user][request] = None

    def remove(self, request: SlotRequest) -> None:
        """Remove a request that has started or was withdrawn."""
        by_rank = self._by_endpoint[request.endpoint]
        rank = _RANKS[request.priority]
        queues = by_rank[rank]
        del queues.users[request.user][request]
        if not queues.users[request.user]:
            del queues.users[request.user]
        if not queues.users:
            self._park(by_rank.pop(rank), (rank, request.endpoint is not None))
        if not by_rank:
            del self._by_endpoint[request.endpoint]

    def park(self, endpoint: Limiter) -> None:
        """Hide the requests for the endpoint from `first`."""
        for rank, queues in self._by_endpoint[endpoint].items():
            self._park(queues, (rank, True))

    def unpark(self, endpoint: Limiter | None) -> None:
        """Show the requests for the endpoint to `first`."""
        for rank, queues in self._by_endpoint[endpoint].items():
            self._ready.setdefault((rank, endpoint is not None), OrderedDict())[queues] = None

    def first(self, now: float, *, model_calls: bool) -> SlotRequest | None:
        """Return the next request that is not parked. Skip model calls unless `model_calls`."""
        kinds = [kind for kind in self._ready if model_calls or not kind[1]]
        if len(kinds) <= 1:
            return self._head(kinds[0]) if kinds else None
        kinds.sort(key=lambda kind: self._served_at.get(kind, 0))
        best = min(kinds, key=lambda kind: kind[0])
        if self._served_since_overdue >= _OVERDUE_EVERY - 1:
            for kind in kinds:
                if kind[0] > best[0] and now - self._head(kind).asked_at >= _OVERDUE_AFTER:
                    return self._head(kind)
        return self._head(best)

    def oldest(self, endpoint: Limiter) -> SlotRequest:
        """Of each priority's next request for the endpoint, return the one made first."""
        heads = (queues.first() for queues in self._by_endpoint[endpoint].values())
        return min(heads, key=lambda request: request.asked_at)

    def served(self, request: SlotRequest) -> None:
        """Advance the rotations past a request that is starting. Call this before `remove`."""
        rank = _RANKS[request.priority]
        kind = rank, request.endpoint is not None
        self._serial += 1
        self._served_at[kind] = self._serial
        self._served_since_overdue = (
            0 if rank > min(self._ready)[0] else self._served_since_overdue + 1
        )
        queues = self._by_endpoint[request.endpoint][rank]
        queues.users.move_to_end(request.user)
        # Stay with one endpoint for as many calls as it has users. Otherwise each user of a crowded
        # endpoint would get less than a user of a quiet one.
        queues.served += 1
        if queues.served >= len(queues.users):
            queues.served = 0
            self._ready[kind].move_to_end(queues)

    def _head(self, kind: tuple[int, bool]) -> SlotRequest:
        return next(iter(self._ready[kind])).first()

    def _park(self, queues: _UserQueues, kind: tuple[int, bool]) -> None:
        if ready := self._ready.get(kind):
            ready.pop(queues, None)
            if not ready:
                del self._ready[kind]
