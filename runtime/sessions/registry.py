"""Admits turns, starts a task for each, and owns the sessions that are in memory."""

import contextvars
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any

from anyio.abc import TaskGroup

from runtime.concurrency.wakeup import Wakeup
from runtime.errors import ClosedError, ConflictError, OverloadedError
from runtime.recall.finder import Finder
from runtime.scheduler.admission import Admission
from runtime.sessions.cache import SessionCache
from runtime.sessions.request import TurnRequest
from runtime.sessions.run import TurnRun, blocked_claims
from runtime.sessions.services import Services
from runtime.sessions.stateless import StatelessRun
from runtime.storage.base import Write, WriteOutcome
from runtime.storage.resume_writes import Adopt, Expire, GiveUp, Suspend
from runtime.storage.writes import Accept, OnBusy, session_busy
from runtime.values.keys import SessionKey
from runtime.values.messages import TurnStatus
from runtime.values.records import Claim, now

_COUNTED: dict[type, str] = {Adopt: "adopted", GiveUp: "given_up", Expire: "expired"}


@dataclass(frozen=True, slots=True)
class RegistryStatistics:
    """The sessions in memory and this process's open turns.

    `loads` counts the turns that had to read their history from storage. The last five fields
    count the turns that this process has adopted, handed over at its shutdown, given up, left
    waiting for a decision, and cancelled because no decision came in time.
    """

    sessions: int
    peak_sessions: int
    open_turns: int
    loads: int
    evictions: int
    adopted: int = 0
    handed_over: int = 0
    given_up: int = 0
    waited: int = 0
    expired: int = 0


class SessionRegistry:
    """Lives on the thread that opened the runtime. It fills `runs`, which others may read."""

    def __init__(
        self, services: Services, finder: Finder, runs: dict[Claim, TurnRun], tasks: TaskGroup
    ) -> None:
        self.runs = runs
        self.cache = SessionCache(
            services.turn_reads, services.commits, services.limits.max_sessions
        )
        self.run_started = Wakeup()
        # The claims of cancelled runs whose last commit failed. The reconciler ends their turns.
        self.unstored_cancellations: dict[SessionKey, set[Claim]] = {}
        self._services = services
        self._finder = finder
        self._tasks = tasks
        self._runs_of: dict[SessionKey, list[TurnRun]] = {}
        self._stateless: set[StatelessRun] = set()
        self._admission = Admission(services.limits)
        self._run_ids = count(1)
        # A turn outlives its caller, so it must not hold on to that request's context variables.
        self._context = contextvars.copy_context()
        self.is_closing = False
        self._emptied = Wakeup()
        self._totals: Counter[str] = Counter()
        services.commits.subscribe(self._tell_runs)

    def check_open(self) -> None:
        self._services.check_thread()
        if self.is_closing:
            raise ClosedError

    def begin(self, key: SessionKey, request: TurnRequest) -> TurnRun:
        """Open a turn, or refuse. Nothing is awaited, so turns are numbered in order of call."""
        self.check_open()
        services = self._services
        max_open = services.limits.max_pending_per_session
        siblings = [run.claim for run in self._runs_of.get(key, ())]
        # A repeat or an interruption adds nothing to the queue, so storage decides on those.
        queues = request.request_id is None and request.on_busy is not OnBusy.INTERRUPT
        if queues and len(siblings) >= max_open:
            raise session_busy(max_open)
        siblings += self.unstored_cancellations.get(key, ())
        resume = services.resume
        can_resume = resume and services.peers.know_format_2 and request.can_be_rebuilt(resume)

        def accept(claim: Claim) -> Accept:
            return Accept(
                key,
                claim,
                request.question,
                request.metadata,
                request.request_id,
                request.on_busy,
                max_open,
                siblings,
                now(),
                resume.name if resume and can_resume else None,
                request.stored_options() if can_resume else None,
            )

        self._admission.check(key.tenant)
        return self._start(key, request, accept)

    def start_run(
        self, key: SessionKey, request: TurnRequest, first_write: Callable[[Claim], Write[Any]]
    ) -> TurnRun:
        """Carry on a turn that has no claim, or refuse. `first_write` must give it the claim."""
        self.check_open()
        if not self.has_only_queued_runs(key):
            self._admission.check(key.tenant)
        return self._start(key, request, first_write)

    def _start(
        self, key: SessionKey, request: TurnRequest, first_write: Callable[[Claim], Write[Any]]
    ) -> TurnRun:
        services = self._services
        self.cache.acquire(key)
        self._admission.enter(key.tenant)

        claim = Claim(services.process, next(self._run_ids))
        acceptance = services.commits.submit(first_write(claim))
        run = TurnRun(services, self.cache, self._finder, key, claim, request, acceptance)
        self.runs[claim] = run
        self._runs_of.setdefault(key, []).append(run)
        self._context.run(self._tasks.start_soon, self._run_and_release, run)
        self.run_started.notify()
        return run

    def has_only_queued_runs(self, key: SessionKey) -> bool:
        """Whether turns of ours wait in the session, for one that does not run here.

        That one is let in even past the limits, since they can free no room until it has ended.
        """
        runs = self._runs_of.get(key, ())
        return bool(runs) and all(
            run.accepted and run.record.status is TurnStatus.QUEUED for run in runs
        )

    def has_room(self, key: SessionKey) -> bool:
        try:
            if not self.has_only_queued_runs(key):
                self._admission.check(key.tenant)
        except OverloadedError:
            return False
        return not self.is_closing and self.cache.has_room(key)

    async def _run_and_release(self, run: TurnRun) -> None:
        try:
            await run.run()
        finally:
            # No task can run between the end of the log and this, so a caller who hears of the
            # end finds the room free.
            del self.runs[run.claim]
            if run.owes_cancellation:
                self.unstored_cancellations.setdefault(run.key, set()).add(run.claim)
            self._runs_of[run.key].remove(run)
            if not self._runs_of[run.key]:
                del self._runs_of[run.key]
                self.cache.release(run.key)
            self._leave(run.key.tenant)

    def begin_stateless(self, run: StatelessRun) -> None:
        self._admission.check(run.key.tenant)
        self._admission.enter(run.key.tenant)
        self._stateless.add(run)
        self._context.run(self._tasks.start_soon, self._run_and_release_stateless, run)

    async def _run_and_release_stateless(self, run: StatelessRun) -> None:
        try:
            await run.run()
        finally:
            self._stateless.remove(run)
            self._leave(run.key.tenant)

    def _leave(self, tenant: str) -> None:
        self._admission.leave(tenant)
        if not self._admission.total:
            self._emptied.notify()

    def _tell_runs(self, write: Write[Any], outcome: WriteOutcome) -> None:
        for run in self._runs_of.get(write.key, ()):
            run.observe(outcome.session, outcome.open_turns)
            # A run that was not accepted when closing began may only now turn out to be resumable.
            if self.is_closing and run.accepted and run.record.resume is not None:
                run.hand_over()
        if outcome.result:
            self._count(write, outcome.result)

    def _count(self, write: Write[Any], result: Any) -> None:
        if isinstance(write, Suspend):
            if result.status is TurnStatus.WAITING:
                self._totals["waited"] += 1
            elif result.status.is_open and self.is_closing:
                self._totals["handed_over"] += 1
        elif name := _COUNTED.get(type(write)):
            self._totals[name] += 1

    def busy_sessions(self) -> Iterable[SessionKey]:
        return self._runs_of.keys()

    def find_repeated(self, key: SessionKey, request: TurnRequest) -> TurnRun | None:
        """The open turn of this process that `request` repeats."""
        if request.request_id is None:
            return None
        same = (run for run in self._runs_of.get(key, ()) if request.repeats(run.request))
        return next((run for run in same if run.accepted), None)

    def check_may_wait(self, key: SessionKey, number: int | None = None) -> None:
        """Refuse a wait that could never end: a turn's own code waiting for its own session.

        `number` is the open turn to wait for, or None for a new one.
        """
        for claim in blocked_claims.get():
            run = self.runs.get(claim)
            if run and run.key == key and (number is None or number >= run.record.number):
                raise ConflictError(
                    "A tool cannot wait for a turn of its own session, which runs one turn at a "
                    "time. Use `start` and do not wait for it, or use another session."
                )

    def begin_closing(self) -> None:
        """Refuse new turns, and hand over the ones that can resume."""
        self._services.check_thread()
        self.is_closing = True
        for run in self.runs.values():
            if run.accepted and run.record.resume is not None:
                run.hand_over()

    async def drain(self) -> None:
        """Wait until every run has ended its turn or left it."""
        while self._admission.total:
            await self._emptied.wait()

    def interrupt_turns(self) -> None:
        for run in self.runs.values():
            run.stop(TurnStatus.INTERRUPTED)
        for call in self._stateless:
            call.stop(TurnStatus.INTERRUPTED)

    def close(self) -> None:
        """Refuse new turns even if the runtime was torn down, and free the cache."""
        self.is_closing = True
        self.cache.clear()

    def statistics(self) -> RegistryStatistics:
        cache = self.cache
        return RegistryStatistics(
            len(cache), cache.peak, len(self.runs), cache.loads, cache.evictions, **self._totals
        )
