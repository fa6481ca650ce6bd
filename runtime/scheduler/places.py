"""Shares out places whose holders may never give them back, such as the threads of hung tools.

A fair order alone cannot do that, since the first tenant may have taken every place before the
second one asks. So a tenant gets another place only while it holds fewer than are free. A tenant
that is alone can take half of them, the next one half of the rest, and so on.

A place that comes free goes to the waiting tenant that holds the fewest, and there to each user in
turn. If that tenant may not have it, then no other may.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import anyio

from runtime.scheduler.heap import Heap


@dataclass(eq=False, slots=True)
class Place:
    """A place that is held once `granted` is set, and is waited for until then."""

    tenant: str
    user: str
    granted: anyio.Event = field(default_factory=anyio.Event)


@dataclass(eq=False, slots=True)
class _Tenant:
    held: int = 0
    waiting: OrderedDict[str, OrderedDict[Place, None]] = field(default_factory=OrderedDict)


class Places:
    """`capacity` places, of which one tenant holds at most `max_of_tenant`."""

    def __init__(self, capacity: int, max_of_tenant: int) -> None:
        self._free = capacity
        self._max_of_tenant = max_of_tenant
        self._tenants: dict[str, _Tenant] = {}
        self._waiting: Heap[_Tenant] = Heap()

    def request(self, tenant: str, user: str) -> Place:
        """Ask for a place. Always `release` it, whether or not it was granted."""
        place, owner = Place(tenant, user), self._tenants.setdefault(tenant, _Tenant())
        was_waiting = bool(owner.waiting)
        owner.waiting.setdefault(user, OrderedDict())[place] = None
        if not was_waiting:
            self._requeue(owner)
            self._grant()
        return place

    def release(self, place: Place) -> None:
        """Give the place back, or stop waiting for it. Call this once for each request."""
        owner = self._tenants[place.tenant]
        if place.granted.is_set():
            owner.held -= 1
            self._free += 1
        else:
            del owner.waiting[place.user][place]
            if not owner.waiting[place.user]:
                del owner.waiting[place.user]
        self._requeue(owner)
        if not owner.held and not owner.waiting:
            del self._tenants[place.tenant]
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            owner = self._waiting.first()
            if owner.held >= min(self._free, self._max_of_tenant):
                return
            user, places = owner.waiting.popitem(last=False)
            place, _ = places.popitem(last=False)
            if places:
                owner.waiting[user] = places
            owner.held += 1
            self._free -= 1
            self._requeue(owner)
            place.granted.set()

    def _requeue(self, owner: _Tenant) -> None:
        if owner.waiting:
            self._waiting.set(owner, owner.held)
        else:
            self._waiting.discard(owner)
