"""Weighted fairness between tenants, measured in the time for which they hold slots.

The tenant that has used the least time, divided by its weight, goes next. Time is charged while a
call runs, since nobody knows its length beforehand.

A virtual clock follows the usage of the tenants being served. A tenant that joins has its usage
raised to the clock, so being absent earns no credit. A tenant that leaves is remembered until the
clock passes its usage, so leaving and returning clears no debt.

Each account is in one of these states:

- Newcomer: it waits, and joined with no debt and nothing running. Newcomers are served first.
- Queued: it waits, in order of usage.
- Running only: it has calls running and none waiting, and is in no queue.
- Absent: it has no work, but its usage is still ahead of the clock.
"""

from collections import OrderedDict
from dataclasses import dataclass

from runtime.scheduler.heap import Heap
from runtime.scheduler.rates import Limiter

# While a call runs, its tenant counts as having used this many seconds more. Otherwise slots that
# come free at the same moment would all go to one tenant, whose usage has had no time to grow.
_RUNNING_SURCHARGE = 1.0
# Seconds charged for any call, so that weights hold for calls too short to time.
_MINIMUM_CHARGE = 0.001
# Newcomers go first, but no more than this many in a row, or a stream of them would starve others.
_NEWCOMERS_IN_A_ROW = 8
# A tenant's usage grows while its calls run, so its key in the heap goes stale. To keep a pick
# cheap, it refreshes only this many keys.
_REFRESHES_PER_PICK = 4
# The usage of this many absent tenants is remembered, plus one for each tenant that waits.
_ABSENT_KEPT = 256


@dataclass(slots=True, eq=False)
class Account:
    """One tenant's usage in one `Shares`, in seconds divided by the tenant's weight."""

    shares: "Shares"
    tenant: Limiter
    used: float
    updated_at: float
    running: int = 0

    @property
    def key(self) -> float:
        """The usage by which tenants are ordered. The lowest goes first."""
        return self.used + self.running * _RUNNING_SURCHARGE / self.tenant.weight

    def update(self, now: float) -> None:
        """Charge the running calls for the time up to `now`."""
        self.used += self.running * (now - self.updated_at) / self.tenant.weight
        self.updated_at = now


class Shares:
    """The tenants that compete for one thing: the pool's slots, or an endpoint."""

    __slots__ = ("_absent", "_accounts", "_clock", "_newcomers", "_newcomers_in_a_row", "_queue")

    def __init__(self) -> None:
        self._accounts: dict[object, Account] = {}
        self._newcomers: OrderedDict[Account, None] = OrderedDict()
        self._queue: Heap[Account] = Heap()
        self._absent: Heap[Account] = Heap()
        self._clock = 0.0
        self._newcomers_in_a_row = 0

    def __bool__(self) -> bool:
        return bool(self._newcomers or self._queue)

    def join(self, tenant: Limiter, now: float) -> None:
        """Note that the tenant has work waiting. Joining again does nothing."""
        account = self._account(tenant, now)
        if account in self._queue or account in self._newcomers:
            return
        behind = self._clock - account.key
        account.used += max(behind, 0.0)
        if behind >= 0 and not account.running:
            self._newcomers[account] = None
        else:
            self._queue.set(account, account.key)

    def leave(self, tenant: Limiter) -> None:
        """Note that the tenant no longer waits. Its running calls are still charged."""
        if account := self._accounts.get(tenant.key):
            self._newcomers.pop(account, None)
            self._queue.discard(account)
            self._reindex(account)

    def first(self, now: float) -> Limiter:
        """Return the tenant to serve next. At least one must be waiting."""
        if self._newcomers and (self._newcomers_in_a_row < _NEWCOMERS_IN_A_ROW or not self._queue):
            return next(iter(self._newcomers)).tenant
        for _ in range(_REFRESHES_PER_PICK):
            account = self._queue.first()
            if not account.running or account.updated_at == now:
                return account.tenant
            account.update(now)
            self._queue.set(account, account.key)
        return self._queue.first().tenant

    def pop(self, now: float) -> Limiter:
        """Remove and return the first tenant."""
        tenant = self.first(now)
        self._count_pick(self._accounts[tenant.key])
        self.leave(tenant)
        return tenant

    def start(self, tenant: Limiter, now: float) -> Account:
        """Begin to charge the tenant for a call. Pass the result to `stop` when the call ends."""
        account = self._account(tenant, now)
        self._clock = max(self._clock, account.used)
        account.running += 1
        account.used += _MINIMUM_CHARGE / tenant.weight
        if account in self._newcomers or account in self._queue:
            self._count_pick(account)
            self._newcomers.pop(account, None)
            self._queue.set(account, account.key)
        # The clock stands still while only newcomers are served, so absent accounts would pile up.
        # Move it forward to forget the oldest.
        if len(self._absent) > len(self._newcomers) + len(self._queue) + _ABSENT_KEPT:
            self._clock = max(self._clock, self._absent.lowest_key())
        while self._absent.lowest_key() <= self._clock:
            del self._accounts[self._absent.pop().tenant.key]
        return account

    def stop(self, account: Account, now: float) -> None:
        """Stop charging for a call."""
        account.update(now)
        account.running -= 1
        self._reindex(account)

    def _count_pick(self, account: Account) -> None:
        self._newcomers_in_a_row = self._newcomers_in_a_row + 1 if account in self._newcomers else 0

    def _account(self, tenant: Limiter, now: float) -> Account:
        account = self._accounts.get(tenant.key)
        if account is None:
            account = self._accounts[tenant.key] = Account(self, tenant, self._clock, now)
        else:
            self._absent.discard(account)
            account.tenant = tenant  # A tenant that left and returned has a new limiter.
            account.update(now)
        return account

    def _reindex(self, account: Account) -> None:
        """Put an account where its state says, or drop it if nothing needs remembering."""
        if account in self._queue:
            self._queue.set(account, account.key)
        elif account.running or account in self._newcomers:
            return
        elif account.used > self._clock:
            self._absent.set(account, account.used)
        else:
            self._absent.discard(account)
            del self._accounts[account.tenant.key]
