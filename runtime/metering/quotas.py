"""Hold tenants and users to their quotas, across all the processes that share a database.

An *account* is what this process knows of one tenant's or user's tokens in the current period: a
reading of the charges, and its own counts that the reading did not include. A check reads again if
the reading is a second old. If the own counts have reached a twentieth of the quota, it first
settles them, so that other processes can see them.

That bounds the overshoot without reference to time. Take the latest reading that any process
started a call on. It was under the quota, and it includes all that the others' readings did. Beyond
its reading, each process has counted less than a twentieth of the quota, plus its calls in flight.

A tenant with no quota has no account, and its checks do no I/O.
"""

import re
from collections import OrderedDict
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from math import inf
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio

from runtime.errors import QuotaExceededError, StorageError
from runtime.metering.meter import Meter, today
from runtime.metering.observers import Observers
from runtime.scheduler.plans import limit_of, plans_of
from runtime.storage.base import Storage
from runtime.storage.charges import ChargeRange
from runtime.storage.fair_reads import ReadLane
from runtime.values.charges import Figures, Payer, QuotaStatus
from runtime.values.keys import SessionKey
from runtime.values.limits import Limits, Quota
from runtime.values.records import now

MAX_READING_AGE = 1.0
MAX_UNSETTLED_SHARE = 0.05
_MAX_ACCOUNTS = 50_000
_READ_SLOTS = 2
_EXCEEDED = re.compile(r"The quota of this (tenant|user) is used up\. It renews on ([\d-]+) .*")

_Owner = tuple[str, ...]


def period_of(per: str, day: date) -> tuple[date, date]:
    """The first day of the period that has `day`, and that of the next."""
    if per == "day":
        return day, day + timedelta(1)
    first = day.replace(day=1)
    return first, (first + timedelta(31)).replace(day=1)


def _midnight(day: date) -> datetime:
    return datetime.combine(day, time(), UTC)


def _exceeded(who: str, renews: date) -> QuotaExceededError:
    # End users read this, so it does not say how large their tenant's plan is.
    message = f"The quota of this {who} is used up. It renews on {renews} at 00:00 UTC."
    return QuotaExceededError(message, max(_midnight(renews).timestamp() - now() / 1e6, 1.0))


def stored_quota_error(message: str) -> QuotaExceededError | None:
    """The error that a turn's stored failure stands for. Format 1 can store only its message."""
    try:
        found = _EXCEEDED.fullmatch(message)
        return _exceeded(found[1], date.fromisoformat(found[2])) if found else None
    except ValueError:
        return None


class _Update:
    """A reading that is under way. The checks that wait for it share its failure."""

    def __init__(self) -> None:
        self.ended = anyio.Event()
        self.error: StorageError | None = None


class _Line:
    """The checks of one session's new turns. It wraps the lock so that it can be weakly held."""

    def __init__(self) -> None:
        self.lock = anyio.Lock(fast_acquire=True)


class _Account:
    __slots__ = ("first", "own", "per", "read_at", "renews", "stored", "unread", "update")

    def __init__(self, per: str, day: date) -> None:
        self.per = per
        self.first, self.renews = period_of(per, day)
        self.stored = 0
        self.read_at = -inf
        # Our tokens that `stored` does not include, by the number of their batch, and their sum.
        self.own: dict[int, int] = {}
        self.unread = 0
        self.update: _Update | None = None

    @property
    def used(self) -> int:
        return self.stored + self.unread

    @property
    def is_stale(self) -> bool:
        return anyio.current_time() - self.read_at >= MAX_READING_AGE

    def must_settle(self, quota: Quota) -> bool:
        return self.unread > 0 and self.unread >= quota.tokens * MAX_UNSETTLED_SHARE


class Quotas:
    def __init__(self, storage: Storage, process: int, meter: Meter, limits: Limits) -> None:
        self._storage = storage
        self._process = process
        self._meter = meter
        self._limits = limits
        self._plans = plans_of(limits)
        # A lane of their own, since turns wait for these reads.
        self._reads = ReadLane(storage, limits, _READ_SLOTS)
        self._accounts: OrderedDict[_Owner, _Account] = OrderedDict()
        self._lines: WeakValueDictionary[SessionKey, _Line] = WeakValueDictionary()
        meter.subscribe(self._add)

    def _quotas_of(self, tenant: str, user: str | None) -> Sequence[tuple[_Owner, Quota]]:
        if self._plans is not None:
            self._plans.check_known(tenant)
        limit = limit_of(self._limits, tenant)
        found: list[tuple[_Owner, Quota]] = []
        if limit.quota is not None:
            found.append(((tenant,), limit.quota))
        if limit.user_quota is not None and user is not None:
            found.append(((tenant, user), limit.user_quota))
        return found

    async def check(self, tenant: str, user: str) -> None:
        """Raise `QuotaExceededError` if either has used up its quota. It waits only to read."""
        refusal = None
        for owner, quota in self._quotas_of(tenant, user):
            account = await self._current_account(owner, quota)
            # If both are used up, the one that renews later says when to try again.
            if account.used >= quota.tokens and (refusal is None or account.renews > refusal[1]):
                refusal = "tenant" if len(owner) == 1 else "user", account.renews
        if refusal is not None:
            raise _exceeded(*refusal)

    async def check_new(self, tenant: str, user: str) -> None:
        """`check` for work that holds no slot yet, and so can wait for its tenant's limits."""
        if self._plans is not None:
            await self._plans.wait_for(tenant)
        await self.check(tenant, user)

    async def check_in_order(self, key: SessionKey) -> None:
        """`check_new` for a turn. A session's return in order, so its turns keep their order."""
        if self._plans is not None or self._quotas_of(key.tenant, key.user):
            line = self._lines.setdefault(key, _Line())
            async with line.lock:
                await self.check_new(key.tenant, key.user)

    async def status(self, tenant: str, user: str | None) -> QuotaStatus | None:
        if self._plans is not None:
            await self._plans.wait_for(tenant)
        for owner, quota in self._quotas_of(tenant, user):
            if user is None or len(owner) == 2:
                account = await self._current_account(owner, quota)
                return QuotaStatus(quota, account.used, _midnight(account.renews))
        return None

    def forget(self, owner: _Owner) -> None:
        """Drop what we know of a user or a tenant that has been erased."""
        for each in [each for each in self._accounts if each[: len(owner)] == owner]:
            del self._accounts[each]

    async def _current_account(self, owner: _Owner, quota: Quota) -> _Account:
        accounts, day = self._accounts, today()
        account = accounts.get(owner)
        if account is None or account.per != quota.per or not account.first <= day < account.renews:
            account = accounts[owner] = _Account(quota.per, day)
            if len(accounts) > _MAX_ACCOUNTS:
                accounts.popitem(last=False)
        accounts.move_to_end(owner)
        while account.is_stale or account.must_settle(quota):
            # Not a lock, which on a busy loop would let only one check through in each pass.
            if (update := account.update) is not None:
                await update.ended.wait()
                if update.error is not None:
                    raise StorageError(*update.error.args)
                continue
            update = account.update = _Update()
            try:
                await self._bring_up_to_date(owner, account, quota)
                break
            except StorageError as error:
                update.error = error
                raise
            finally:
                account.update = None
                update.ended.set()
        return account

    async def _bring_up_to_date(self, owner: _Owner, account: _Account, quota: Quota) -> None:
        if account.is_stale and not account.must_settle(quota):
            try:
                await self._meter.settle_if_older(MAX_READING_AGE)
                await self._read(owner, account)
            except StorageError:
                # The bound on the overshoot holds with an old reading, though not with none.
                if account.read_at == -inf:
                    raise
                account.read_at = anyio.current_time()
        while account.must_settle(quota):
            await self._meter.settle_own()
            await self._read(owner, account)

    async def _read(self, owner: _Owner, account: _Account) -> None:
        since, until = str(account.first), str(account.renews - timedelta(1))
        wanted = ChargeRange.of(owner, named=len(owner) == 2, since=since, until=until)
        settled = self._meter.settled
        spent = await self._reads.of(owner).run(self._storage.spent, self._process, wanted)
        included = max(spent.last_batch, settled)
        account.own = {number: own for number, own in account.own.items() if number > included}
        account.stored, account.unread = spent.tokens, sum(account.own.values())
        account.read_at = anyio.current_time()

    def _add(self, payer: Payer, batch: int, figures: Figures) -> None:
        if not self._accounts:
            return
        tokens = figures.input_tokens + figures.output_tokens
        for owner in ((payer.tenant,), (payer.tenant, payer.user)):
            if account := self._accounts.get(owner):
                account.own[batch] = account.own.get(batch, 0) + tokens
                account.unread += tokens


class Metering(NamedTuple):
    """What a model call needs: to be let through before it starts, observed, and counted."""

    quotas: Quotas
    meter: Meter
    observers: Observers
