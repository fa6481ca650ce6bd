"""Weighted fairness between tenants, measured in the time for which they hold slots.

The tenant that has used the least goes next. Time counts while a call runs, since nobody knows
its length beforehand. A clock follows the usage of those served: a tenant joins no earlier than
the clock, so absence earns nothing, and is remembered until the clock has passed it, so leaving
cancels nothing.
"""

from collections import OrderedDict
from dataclasses import dataclass

from runtime.scheduler.heap import Heap
from runtime.scheduler.rates import Limiter

# Seconds held against each running call. Slots that come free together are so shared out, and a
# tenant's long calls weigh on it before they have run for long.
_DEPOSIT = 1.0
# Seconds charged for any call, so that weights hold for calls too short to time.
_FEE = 0.001
# Newcomers go first, but no more than this many in a row, or a stream of them would starve others.
_NEWCOMERS_IN_A_ROW = 8
# The keys of tenants with running calls go stale. A pick refreshes only this many.
_REFRESHES = 4
# Absent tenants whose usage is remembered, beyond one for each that waits.
_ABSENT_KEPT = 256


@dataclass(slots=True, eq=False)
class Account:
    shares: "Shares"
    tenant: Limiter
    used: float
    updated_at: float
    running: int = 0

    @property
    def key(self) -> float:
        return self.used + self.running * _DEPOSIT / self.tenant.weight

    def update(self, now: float) -> None:
        self.used += self.running * (now - self.updated_at) / self.tenant.weight
        self.updated_at = now


class Shares:
    """The tenants that compete for one thing: the pool's slots, or an endpoint."""

    __slots__ = ("_absent", "_accounts", "_clock", "_in_a_row", "_newcomers", "_queue")

    def __init__(self) -> None:
        self._accounts: dict[object, Account] = {}
        self._newcomers: OrderedDict[Account, None] = OrderedDict()
        self._queue: Heap[Account] = Heap()
        self._absent: Heap[Account] = Heap()
        self._clock = 0.0
        self._in_a_row = 0

    def __bool__(self) -> bool:
        return bool(self._newcomers or self._queue)

    def join(self, tenant: Limiter, now: float) -> None:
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
        if account := self._accounts.get(tenant.key):
            self._newcomers.pop(account, None)
            self._queue.discard(account)
            self._file(account)

    def first(self, now: float) -> Limiter:
        if self._newcomers and (self._in_a_row < _NEWCOMERS_IN_A_ROW or not self._queue):
            return next(iter(self._newcomers)).tenant
        for _ in range(_REFRESHES):
            account = self._queue.first()
            if not account.running or account.updated_at == now:
                return account.tenant
            account.update(now)
            self._queue.set(account, account.key)
        return self._queue.first().tenant

    def pop(self, now: float) -> Limiter:
        """Remove and return the first tenant."""
        tenant = self.first(now)
        self._count_turn(self._accounts[tenant.key])
        self.leave(tenant)
        return tenant

    def start(self, tenant: Limiter, now: float) -> Account:
        """Begin to charge for a call. The result is for `stop`."""
        account = self._account(tenant, now)
        self._clock = max(self._clock, account.used)
        account.running += 1
        account.used += _FEE / tenant.weight
        if account in self._newcomers or account in self._queue:
            self._count_turn(account)
            self._newcomers.pop(account, None)
            self._queue.set(account, account.key)
        # While only newcomers are served the clock would stand, and the absent would pile up.
        if len(self._absent) > len(self._newcomers) + len(self._queue) + _ABSENT_KEPT:
            self._clock = max(self._clock, self._absent.lowest_key())
        while self._absent.lowest_key() <= self._clock:
            del self._accounts[self._absent.pop().tenant.key]
        return account

    def stop(self, account: Account, now: float) -> None:
        account.update(now)
        account.running -= 1
        self._file(account)

    def _count_turn(self, account: Account) -> None:
        self._in_a_row = self._in_a_row + 1 if account in self._newcomers else 0

    def _account(self, tenant: Limiter, now: float) -> Account:
        account = self._accounts.get(tenant.key)
        if account is None:
            account = self._accounts[tenant.key] = Account(self, tenant, self._clock, now)
        else:
            self._absent.discard(account)
            account.tenant = tenant  # A tenant that left and returned has a new meter.
            account.update(now)
        return account

    def _file(self, account: Account) -> None:
        if account in self._queue:
            self._queue.set(account, account.key)
        elif account.running or account in self._newcomers:
            return
        elif account.used > self._clock:
            self._absent.set(account, account.used)
        else:
            self._absent.discard(account)
            del self._accounts[account.tenant.key]
