"""Which of the waiting writes share the next commit. Nothing here awaits.

Each write belongs to a `Lane`, and lanes commit side by side, so that a turn never waits for
another session's bulk write. Within a lane, tenants take turns at filling a batch.

A session's writes keep their order. They are in one lane at a time, and a write for another lane
is held back until those before it are settled. Within a lane a tenant's writes are taken in order,
and by one batch at a time. The writes of different sessions have no order.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Generic, Protocol, TypeVar

from runtime.storage.base import MAX_COMMIT_BYTES, Lane
from runtime.values.keys import SessionKey


class Queued(Protocol):
    key: SessionKey
    size: int
    lane: Lane
    # Whether a batch has it, so that its session may already have been read.
    is_taken: bool


Q = TypeVar("Q", bound=Queued)


class _SessionWrites(Generic[Q]):
    """A session's unsettled writes: `in_lane` of them in `lane`, and then those `held` back."""

    __slots__ = ("held", "in_lane", "lane", "last")

    def __init__(self, first: Q) -> None:
        self.lane = first.lane
        self.in_lane = 0
        self.held: list[Q] = []
        self.last = first


class _TenantQueues(Generic[Q]):
    """The writes that wait in one lane. The tenant who was served longest ago comes first."""

    def __init__(self) -> None:
        self.waiting: OrderedDict[str, deque[Q]] = OrderedDict()
        self.committing: set[str] = set()

    def add(self, write: Q) -> None:
        if (queue := self.waiting.get(write.key.tenant)) is None:
            queue = self.waiting[write.key.tenant] = deque()
        queue.append(write)

    def take(self, max_tenants: int | None) -> list[Q]:
        ready = deque([each for each in self.waiting if each not in self.committing][:max_tenants])
        batch: list[Q] = []
        room = MAX_COMMIT_BYTES
        share = room / (len(ready) or 1)
        while ready and room > 0:
            tenant = ready.popleft()
            queue, until = self.waiting[tenant], max(room - share, 0)
            while queue and room > until:
                write = queue.popleft()
                write.is_taken = True
                room -= write.size
                batch.append(write)
            self.committing.add(tenant)
            if queue:
                self.waiting.move_to_end(tenant)
                ready.append(tenant)
            else:
                del self.waiting[tenant]
        return batch


class WriteQueue(Generic[Q]):
    """Holds each write from `add` until `finish`. Its length counts those not yet taken."""

    def __init__(self) -> None:
        self._lanes = {lane: _TenantQueues[Q]() for lane in Lane}
        self._sessions: dict[SessionKey, _SessionWrites[Q]] = {}
        self._waiting = 0

    def __len__(self) -> int:
        return self._waiting

    def __iter__(self) -> Iterator[Q]:
        for lane in self._lanes.values():
            for queue in lane.waiting.values():
                yield from queue
        for session in self._sessions.values():
            yield from session.held

    def add(self, write: Q) -> None:
        if (session := self._sessions.get(write.key)) is None:
            session = self._sessions[write.key] = _SessionWrites(write)
        session.last = write
        self._waiting += 1
        if session.held or session.lane is not write.lane:
            session.held.append(write)
        else:
            session.in_lane += 1
            self._lanes[write.lane].add(write)

    def take(self, lane: Lane) -> list[Q]:
        """Return the lane's next batch, which may be empty. Only its last write can overfill it."""
        # A commit of the other lanes can be slow, so tenants do not share one.
        batch = self._lanes[lane].take(None if lane is Lane.ORDINARY else 1)
        self._waiting -= len(batch)
        return batch

    def finish(self, lane: Lane, batch: Iterable[Q]) -> set[Lane]:
        """Forget a batch that is settled. Return the lanes that got writes which it held back."""
        committing, woken = self._lanes[lane].committing, set()
        for write in batch:
            committing.discard(write.key.tenant)
            session = self._sessions[write.key]
            session.in_lane -= 1
            if session.in_lane:
                continue
            if session.held:
                self._release_held(session)
                woken.add(session.lane)
            else:
                del self._sessions[write.key]
        return woken

    def _release_held(self, session: _SessionWrites[Q]) -> None:
        session.lane = session.held[0].lane
        for write in session.held:
            if write.lane is not session.lane:
                break
            session.in_lane += 1
            self._lanes[write.lane].add(write)
        del session.held[: session.in_lane]

    def last_of(self, key: SessionKey) -> Q | None:
        session = self._sessions.get(key)
        return session.last if session else None

    def last_of_each(self) -> list[Q]:
        return [session.last for session in self._sessions.values()]
