"""A runner's own limits: a few places, filled first come, first served."""

from collections import OrderedDict
from collections.abc import Iterable

from runtime.errors import OverloadedError
from runtime.pool.job import Job


class Places:
    def __init__(self, concurrency: int, max_waiting: int | None) -> None:
        self._concurrency = concurrency
        self._max_waiting = max_waiting
        self._holders: set[Job] = set()
        self._waiting: OrderedDict[Job, None] = OrderedDict()

    def check(self) -> None:
        if len(self._holders) == self._concurrency and len(self._waiting) == self._max_waiting:
            raise OverloadedError(
                f"The runner is busy, and {len(self._waiting)} tasks wait for it. "
                "Try again shortly, or raise its max_waiting."
            )

    def enter(self, job: Job) -> None:
        self._waiting[job] = None
        self._fill()

    def leave(self, job: Job) -> None:
        self._waiting.pop(job, None)
        self._holders.discard(job)
        self._fill()

    def blocking(self, job: Job) -> Iterable[Job]:
        """Return the holders, if `job` waits here and is sure to need one of them to give way."""
        if job in self._waiting and (
            self._concurrency == 1
            or all(any(work in self._waiting for work in held.awaiting) for held in self._holders)
        ):
            return self._holders
        return ()

    def _fill(self) -> None:
        if self._waiting and len(self._holders) < self._concurrency:
            job, _ = self._waiting.popitem(last=False)
            self._holders.add(job)
            job.queue()
