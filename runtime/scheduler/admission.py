"""Refuses new work when too much is open already, in all or for one tenant."""

from collections import Counter

from runtime.errors import InvalidInputError, OverloadedError
from runtime.values.limits import Limits


class Admission:
    """Counts the open work of one kind, such as turns or tasks. `noun` names it in errors.

    `field` is the one of `limits` that caps it.

    Call `check` and then `enter` with no `await` between them, and `leave` when the work has ended.
    """

    def __init__(self, limits: Limits, noun: str = "turns", field: str = "max_pending") -> None:
        self._most: int = getattr(limits, field)
        self._field = field
        self._limits = limits
        self._noun = noun
        self._by_tenant: Counter[str] = Counter()
        self.total = 0

    def check(self, tenant: str, count: int = 1) -> None:
        """Raise unless the tenant may open `count` more.

        The error is `OverloadedError` if there is no room now, and `InvalidInputError` if there
        never can be.
        """
        limits = self._limits
        if count > max(1, limits.tenant_share * self._most + 1e-9):
            raise InvalidInputError(
                f"{count} {self._noun} are more than a tenant can ever have open. "
                f"Send fewer at a time, or raise Limits.{self._field}."
            )
        more = "" if count == 1 else f", and no room for {count} more"
        if self.total + count > self._most:
            raise OverloadedError(
                f"The runtime already has {self.total} open {self._noun}{more}. "
                f"Try again shortly, or raise Limits.{self._field}."
            )
        own = self._by_tenant[tenant]
        left_by_others = self._most - (self.total - own)
        # Any tenant may have one. The tolerance keeps 0.29 * 100 from rounding down to 28.
        if own + count > max(1, limits.tenant_share * left_by_others + 1e-9):
            raise OverloadedError(
                f"This tenant already has its share of the open {self._noun}, {own}{more}. "
                f"Try again shortly, or raise Limits.tenant_share or Limits.{self._field}."
            )

    def enter(self, tenant: str) -> None:
        """Count one more piece of the tenant's work as open."""
        self.total += 1
        self._by_tenant[tenant] += 1

    def leave(self, tenant: str) -> None:
        """Count one piece of the tenant's work as ended."""
        self.total -= 1
        self._by_tenant[tenant] -= 1
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]
