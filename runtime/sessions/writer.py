"""Write what a run holds until storage has it. A tool's result or a reply cannot be had again.

A failed commit may have landed, or may land later. Writing again is safe all the same: a step names
the row that it must become, and a run's last write gives up the claim that any repeat would need.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import anyio

from runtime.concurrency.wakeup import Wakeup
from runtime.errors import SessionRuntimeError, StorageError
from runtime.sessions import endings
from runtime.sessions.services import Services
from runtime.storage.base import LastingStorageError, RolledBackError, UnexpectedStorageError, Write
from runtime.storage.group_commit import Receipt
from runtime.storage.writes import AddStep
from runtime.values.records import TurnRecord

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
# These may be the fault of the write itself, so it is given up after about five seconds.
_REFUSALS = (RolledBackError, UnexpectedStorageError)
_MAX_REFUSALS = 8


@dataclass(slots=True)
class _Step:
    write: AddStep
    receipt: Receipt[TurnRecord | None]
    on_stored: Callable[[AddStep], None]
    is_stored: bool = False


class TurnWriter:
    """All the steps and the last write of one run."""

    __slots__ = ("_broken_by", "_is_closing", "_services", "_steps", "_wakeup", "has_failed")

    def __init__(self, services: Services) -> None:
        # Whether any commit has failed, so that a write may have landed without our hearing of it.
        self.has_failed = False
        self._services = services
        # Made by the first step, since most turns have none.
        self._steps: deque[_Step] | None = None
        # Why a step was given up. No later one can be stored, since rows have no gaps.
        self._broken_by: SessionRuntimeError | None = None
        self._is_closing = False
        self._wakeup = Wakeup()

    def stop_retrying(self) -> None:
        """The runtime's grace is over. Each write gets one more try at most."""
        self._is_closing = True
        self._wakeup.notify()

    async def store_last(self, write: Write[TurnRecord | None]) -> TurnRecord | None:
        """Return the turn, or None if the run's claim is gone."""
        failures = 0
        while True:
            try:
                return await self._services.submit(write).wait()
            except StorageError as error:
                await self._pause(error, failures)
                failures += 1

    def submit_step(self, write: AddStep, on_stored: Callable[[AddStep], None]) -> None:
        """`on_stored` is called in the order of the rows, whichever tool's task wakes first."""
        if self._steps is None:
            self._steps = deque()
        self._steps.append(_Step(write, self._services.submit(write), on_stored))

    async def wait_for_steps(self) -> None:
        """Return once the steps that were submitted so far are stored."""
        if self._steps:
            await self._store_through(self._steps[-1], self._steps)

    async def finish_steps(self) -> bool:
        """Store the steps whose tasks a stop has cancelled. Return whether all steps are stored."""
        try:
            await self.wait_for_steps()
        except SessionRuntimeError:
            return False
        return True

    async def _store_through(self, step: _Step, steps: deque[_Step]) -> None:
        failures = 0
        while not step.is_stored:
            if self._broken_by is not None:
                raise self._broken_by
            try:
                await self._wait_for(step, steps, failures)
            except SessionRuntimeError as error:
                self._broken_by = error
            failures += 1

    async def _wait_for(self, step: _Step, steps: deque[_Step], failures: int) -> None:
        """Wait for the step's commit. If it failed, pause, and submit the failed steps again."""
        try:
            if await step.receipt.wait() is None and not step.is_stored:
                raise endings.interrupted()
        except StorageError as error:
            if not step.is_stored:
                await self._pause(error, failures)
            for each in steps:
                if each.receipt.is_settled and each.receipt.outcome.error is not None:
                    each.receipt = self._services.submit(each.write)
            return
        # Storage takes a step only after those before it, so they are stored too.
        while not step.is_stored:
            earliest = steps.popleft()
            earliest.is_stored = True
            earliest.on_stored(earliest.write)

    async def _pause(self, error: StorageError, failures: int) -> None:
        """Wait before the next try, or raise `error` if there is to be none."""
        self.has_failed = True
        is_refused = isinstance(error, _REFUSALS) and failures >= _MAX_REFUSALS
        if self._is_closing or is_refused or isinstance(error, LastingStorageError):
            raise error
        with anyio.move_on_after(min(_FIRST_PAUSE * 2 ** min(failures, 10), _LONGEST_PAUSE)):
            await self._wakeup.wait()
