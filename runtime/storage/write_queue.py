"""Which of the waiting writes share the next commit. Nothing here awaits.

Each write belongs to a `Lane`, and lanes commit side by side, so that a turn never waits for
another session's bulk write. Within a lane, tenants take turns at filling a batch.

An equal share of each batch is not enough for a quiet tenant. It waits for the batch under way, and
then for the work that the batch's writes set off on the event loop, such as hundreds of model
calls. So while several tenants are writing, each puts only a little into one ordinary batch. A
tenant that is alone has whole batches, which cost less for each write.

A session's writes keep their order. They are in one lane at a time, and a write for another lane
is held back until those before it are settled. Within a lane a tenant's writes are taken in order,
and by one batch at a time. The writes of different sessions have no order.

Writes that storage left out, because another process holds their session, are put back. Ordinary
ones go to the contended lane. A batch there has one session, and the sessions go round.
"""

from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from math import inf
from typing import Generic, Protocol, TypeVar

from runtime.storage.base import MAX_COMMIT_BYTES, ROW_BYTES, Lane
from runtime.values.keys import SessionKey

# What one tenant puts into an ordinary batch, for this many batches after another tenant's write.
MAX_SHARE_BYTES = 32 * ROW_BYTES
SHARED_BATCHES = 1000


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

    def take(self, max_tenants: int | None, max_share: float = inf) -> list[Q]:
        ready = deque([each for each in self.waiting if each not in self.committing][:max_tenants])
        batch: list[Q] = []
        room = MAX_COMMIT_BYTES
        share = min(room / (len(ready) or 1), max_share)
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
                if max_share == inf:
                    ready.append(tenant)
            else:
                del self.waiting[tenant]
        return batch

    def take_one_session(self) -> list[Q]:
        """Take the next tenant's first writes, for as long as they are to the same session."""
        tenant = next((each for each in self.waiting if each not in self.committing), None)
        if tenant is None:
            return []
        queue, batch = self.waiting.pop(tenant), []
        key = queue[0].key
        while queue and queue[0].key == key:
            queue[0].is_taken = True
            batch.append(queue.popleft())
        self.committing.add(tenant)
        if queue:
            self.waiting[tenant] = queue
        return batch

    def remove(self, keys: Collection[SessionKey]) -> list[Q]:
        """Take out the waiting writes of these sessions, and return them in order."""
        removed: list[Q] = []
        for tenant in {key.tenant for key in keys} & self.waiting.keys():
            queue = self.waiting[tenant]
            removed += (write for write in queue if write.key in keys)
            if kept := deque(write for write in queue if write.key not in keys):
                self.waiting[tenant] = kept
            else:
                del self.waiting[tenant]
        return removed


class WriteQueue(Generic[Q]):
    """Holds each write from `add` until `finish`. Its length counts those not yet taken."""

    def __init__(self) -> None:
        self._lanes = {lane: _TenantQueues[Q]() for lane in Lane}
        self._sessions: dict[SessionKey, _SessionWrites[Q]] = {}
        self._waiting = 0
        self._last_tenant: str | None = None
        self._shared_batches_left = 0

    def __len__(self) -> int:
        return self._waiting

    @property
    def is_idle(self) -> bool:
        """Whether no write is waiting or in a batch."""
        return not self._sessions

    def __iter__(self) -> Iterator[Q]:
        for lane in self._lanes.values():
            for queue in lane.waiting.values():
                yield from queue
        for session in self._sessions.values():
            yield from session.held

    def add(self, write: Q) -> None:
        if (session := self._sessions.get(write.key)) is None:
            session = self._sessions[write.key] = _SessionWrites(write)
        if write.key.tenant != self._last_tenant:
            if self._last_tenant is not None:
                self._shared_batches_left = SHARED_BATCHES
            self._last_tenant = write.key.tenant
        session.last = write
        self._waiting += 1
        if session.held or session.lane is not write.lane:
            session.held.append(write)
        else:
            session.in_lane += 1
            self._lanes[write.lane].add(write)

    def take(self, lane: Lane) -> list[Q]:
        """Return the lane's next batch, which may be empty. Only its last write can overfill it."""
        if lane is Lane.CONTENDED:
            batch = self._lanes[lane].take_one_session()
        elif lane is not Lane.ORDINARY:
            # A commit of these lanes can be slow, so tenants do not share one.
            batch = self._lanes[lane].take(1)
        elif self._shared_batches_left:
            batch = self._lanes[lane].take(None, MAX_SHARE_BYTES)
            self._shared_batches_left -= bool(batch)
        else:
            batch = self._lanes[lane].take(None)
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

    def put_back(self, lane: Lane, writes: Sequence[Q]) -> Lane:
        """Queue again all that a batch had of some sessions. Return the lane that they are in."""
        source = self._lanes[lane]
        target = Lane.CONTENDED if lane is Lane.ORDINARY else lane
        by_session: dict[SessionKey, list[Q]] = {}
        for write in writes:
            by_session.setdefault(write.key, []).append(write)
        for write in reversed(source.remove(by_session)):
            self._sessions[write.key].held.insert(0, write)
        for key, own in by_session.items():
            source.committing.discard(key.tenant)
            session = self._sessions[key]
            session.lane, session.in_lane = target, len(own)
            for write in own:
                write.is_taken = False
                self._lanes[target].add(write)
        self._waiting += len(writes)
        return target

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
