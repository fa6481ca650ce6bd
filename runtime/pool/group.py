"""Tasks that complete together or not at all."""

import pickle
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from runtime.pool.errors import TaskCancelledError
from runtime.pool.job import Job
from runtime.pool.work import Status, Work

if TYPE_CHECKING:
    from runtime.pool.dispatcher import Dispatcher


class Group(Work):
    """Its progress is the number of members that have completed."""

    def __init__(self, dispatcher: "Dispatcher", members: list[Job]) -> None:
        super().__init__(dispatcher, "A group of tasks")
        self._members = members
        self._open = len(members)
        self._ending: tuple[Status, Exception] | None = None
        for member in members:
            member.watchers[self._member_done] = None
        if not members:
            self.settle("completed")

    def state(self) -> Status:
        begun = not self.done and any(member.status != "waiting" for member in self._members)
        return "running" if begun else self.status

    def cancel(self, reason: Exception) -> None:
        self._stop("cancelled", reason, reason)

    def value(self) -> list[Any]:
        return [member.value() for member in self._members]

    def needs(self) -> Iterable[Work]:
        return self._members

    def _member_done(self, member: Work) -> None:
        member.error_seen = True
        self._open -= 1
        if member.error is None:
            self.report(pickle.dumps(len(self._members) - self._open))
        else:
            reason = TaskCancelledError("Another task of the group did not complete.")
            self._stop(member.status, member.error, reason)
        if not self._open:
            self.settle(*self._ending or ("completed", None))

    def _stop(self, status: Status, error: Exception, reason: Exception) -> None:
        if self._ending is None:
            self._ending = status, error
            for member in reversed(self._members):  # So that what one frees starts no other.
                member.cancel(reason)
