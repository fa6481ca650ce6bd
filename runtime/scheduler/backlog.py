"""The order of one tenant's waiting work: by priority, then its users in turn."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from runtime.scheduler.rates import Limiter
from runtime.scheduler.shares import Account
from runtime.values.limits import Priority

# Work that has waited this many seconds is overdue, and gets one in every few of its tenant's
# slots. Were it promoted outright, an old batch would hold up all urgent work.
_PATIENCE = 5.0
_OVERDUE_EVERY = 4

_RANKS = {priority: rank for rank, priority in enumerate(Priority)}


class RequestState(Enum):
    WAITING = auto()
    RUNNING = auto()
    ENDED = auto()


@dataclass(slots=True, eq=False)
class SlotRequest:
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
    """Where its time is charged. Work that did not have to wait took nothing from anyone."""


class _UserQueues:
    """The requests of one priority for one endpoint. Ordered dicts make any removal cheap."""

    __slots__ = ("served", "users")

    def __init__(self) -> None:
        self.users: OrderedDict[str, OrderedDict[SlotRequest, None]] = OrderedDict()
        self.served = 0

    def first(self) -> SlotRequest:
        return next(iter(next(iter(self.users.values()))))


class Backlog:
    """A tenant's waiting requests. Those for an endpoint can be parked, all in one step."""

    __slots__ = ("_lanes", "_on_merit", "_ready", "_served_at", "_turn", "missed_since")

    def __init__(self) -> None:
        self._lanes: dict[Limiter | None, dict[int, _UserQueues]] = {}
        # Lanes that are not parked, by rank and by whether the tenant's limits apply to them.
        self._ready: dict[tuple[int, bool], OrderedDict[_UserQueues, None]] = {}
        self._served_at: dict[tuple[int, bool], int] = {}
        self._turn = 0
        self._on_merit = 0
        # Since when the tenant's limits have made it miss every turn at an endpoint.
        self.missed_since: dict[Limiter, float] = {}

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def wants(self, endpoint: Limiter | None) -> bool:
        return endpoint in self._lanes

    def add(self, request: SlotRequest) -> None:
        """Queue a request. A new lane stays parked until `unpark`."""
        lanes = self._lanes.setdefault(request.endpoint, {})
        rank = _RANKS[request.priority]
        lane = lanes.get(rank) or lanes.setdefault(rank, _UserQueues())
        if request.user not in lane.users:
            lane.users[request.user] = OrderedDict()
        lane.users[request.user][request] = None

    def remove(self, request: SlotRequest) -> None:
        lanes = self._lanes[request.endpoint]
        rank = _RANKS[request.priority]
        lane = lanes[rank]
        del lane.users[request.user][request]
        if not lane.users[request.user]:
            del lane.users[request.user]
        if not lane.users:
            self._park(lanes.pop(rank), (rank, request.endpoint is not None))
        if not lanes:
            del self._lanes[request.endpoint]

    def park(self, endpoint: Limiter) -> None:
        for rank, lane in self._lanes[endpoint].items():
            self._park(lane, (rank, True))

    def unpark(self, endpoint: Limiter | None) -> None:
        for rank, lane in self._lanes[endpoint].items():
            self._ready.setdefault((rank, endpoint is not None), OrderedDict())[lane] = None

    def first(self, now: float, *, model_calls: bool) -> SlotRequest | None:
        """Return the next request that is not parked; a model call only if those are allowed."""
        kinds = [kind for kind in self._ready if model_calls or not kind[1]]
        if len(kinds) <= 1:
            return self._head(kinds[0]) if kinds else None
        kinds.sort(key=lambda kind: self._served_at.get(kind, 0))
        best = min(kinds, key=lambda kind: kind[0])
        if self._on_merit >= _OVERDUE_EVERY - 1:
            for kind in kinds:
                if kind[0] > best[0] and now - self._head(kind).asked_at >= _PATIENCE:
                    return self._head(kind)
        return self._head(best)

    def oldest(self, endpoint: Limiter) -> SlotRequest:
        heads = (lane.first() for lane in self._lanes[endpoint].values())
        return min(heads, key=lambda request: request.asked_at)

    def served(self, request: SlotRequest) -> None:
        """Move on from what `first` returned, before it is removed."""
        rank = _RANKS[request.priority]
        kind = rank, request.endpoint is not None
        self._turn += 1
        self._served_at[kind] = self._turn
        self._on_merit = 0 if rank > min(self._ready)[0] else self._on_merit + 1
        lane = self._lanes[request.endpoint][rank]
        lane.users.move_to_end(request.user)
        # A lane's turn lasts a call for each user, so that a busy endpoint's users lose nothing.
        lane.served += 1
        if lane.served >= len(lane.users):
            lane.served = 0
            self._ready[kind].move_to_end(lane)

    def _head(self, kind: tuple[int, bool]) -> SlotRequest:
        return next(iter(self._ready[kind])).first()

    def _park(self, lane: _UserQueues, kind: tuple[int, bool]) -> None:
        if ready := self._ready.get(kind):
            ready.pop(lane, None)
            if not ready:
                del self._ready[kind]
