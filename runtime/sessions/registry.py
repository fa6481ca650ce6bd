"""Admits turns, starts a task for each, and owns the sessions that are in memory."""

import contextvars
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any

from anyio.abc import TaskGroup

from runtime.concurrency.wakeup import Wakeup
from runtime.errors import ClosedError, ConflictError, OverloadedError
from runtime.metering.observers import Watch
from runtime.recall.finder import Finder
from runtime.scheduler.admission import Admission
from runtime.sessions.cache import SessionCache
from runtime.sessions.observed import ObservedLog, report_repeat
from runtime.sessions.request import TurnRequest
from runtime.sessions.run import TurnRun, blocked_claims
from runtime.sessions.services import Services
from runtime.sessions.stateless import StatelessRun
from runtime.storage.base import Write, WriteOutcome
from runtime.storage.resume_writes import Adopt, Expire, GiveUp, Suspend
from runtime.storage.writes import MAX_INTERRUPTED, Accept, OnBusy, session_busy
from runtime.values.keys import SessionKey
from runtime.values.messages import TurnStatus
from runtime.values.observing import Outcome
from runtime.values.records import Claim, now

_COUNTED: dict[type, str] = {Adopt: "adopted", GiveUp: "given_up", Expire: "expired"}


@dataclass(frozen=True, slots=True)
class RegistryStatistics:
    """The sessions in memory and this process's open turns.

    `loads` counts the turns that had to read their history from storage, and `cache_bytes` is
    the memory of idle sessions' histories. The other five fields count the turns that this process
    has adopted, handed over at its shutdown, given up, left waiting for a decision, and cancelled
    because no decision came in time.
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
    cache_bytes: int = 0


class _SessionRuns:
    """A session's runs. A commit concerns only those that hold a turn, which storage bounds."""

    __slots__ = ("asking", "count", "holding")

    def __init__(self) -> None:
        # In order of their first writes, which have not given them a turn yet.
        self.asking: OrderedDict[Claim, TurnRun] = OrderedDict()
        self.holding: dict[Claim, TurnRun] = {}
        # It includes the runs that have given up their claims and are about to return.
        self.count = 0


class SessionRegistry:
    """Lives on the thread that opened the runtime. It fills `runs`, which others may read."""

    def __init__(
        self, services: Services, finder: Finder, runs: dict[Claim, TurnRun], tasks: TaskGroup
    ) -> None:
        self.runs = runs
        self.cache = SessionCache(services.turn_reads, services.commits, services.limits)
        self.run_started = Wakeup()
        self._services = services
        self._finder = finder
        self._tasks = tasks
        self._runs_of: dict[SessionKey, _SessionRuns] = {}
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

    def begin(
        self,
        key: SessionKey,
        request: TurnRequest,
        refusal: OverloadedError | None = None,
        watch: Watch[Outcome] | None = None,
    ) -> TurnRun:
        """Open a turn, or refuse. Nothing is awaited, so turns are numbered in order of call.

        With `refusal`, the request gets that error unless it repeats a turn.
        """
        self.check_open()
        services = self._services
        if request.blobs:
            services.peers.check_may_store_attachments()
        if request.replacement:
            services.peers.check_format_2("A turn cannot be replaced")
        if merges := request.on_busy is OnBusy.MERGE:
            services.peers.check_format_2("Turns cannot be merged")
        max_open = services.limits.max_pending_per_session
        runs = self._runs_of.get(key) or _SessionRuns()
        # A repeat takes no room, and a merge takes another turn's, so storage decides on those.
        if request.request_id is None and not merges:
            # An interruption cancels what fills the session, so it gets in when that is just full.
            interrupts = request.on_busy is OnBusy.INTERRUPT or request.replacement is not None
            room = max(max_open, MAX_INTERRUPTED) + 1 if interrupts else max_open
            if len(runs.asking) + len(runs.holding) >= room:
                raise session_busy(max_open)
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
                list(runs.holding),
                next(iter(runs.asking), claim).run,
                now(),
                resume.name if resume and can_resume else None,
                request.stored_options() if can_resume else None,
                blobs=request.blobs,
                replacement=request.replacement,
                refusal=refusal,
            )

        self._admission.check(key.tenant)
        return self._start(key, request, accept, watch)

    def start_run(
        self, key: SessionKey, request: TurnRequest, first_write: Callable[[Claim], Write[Any]]
    ) -> TurnRun:
        """Carry on a turn that has no claim, or refuse. `first_write` must give it the claim."""
        self.check_open()
        if not self.has_only_queued_runs(key):
            self._admission.check(key.tenant)
        return self._start(key, request, first_write)

    def _start(
        self,
        key: SessionKey,
        request: TurnRequest,
        first_write: Callable[[Claim], Write[Any]],
        watch: Watch[Outcome] | None = None,
    ) -> TurnRun:
        services = self._services
        self.cache.acquire(key)
        self._admission.enter(key.tenant)

        claim = Claim(services.process, next(self._run_ids))
        acceptance = services.commits.submit(first_write(claim))
        run = TurnRun(services, self.cache, self._finder, key, claim, request, acceptance, watch)
        self.runs[claim] = run
        runs = self._runs_of.get(key) or self._runs_of.setdefault(key, _SessionRuns())
        runs.asking[claim] = run
        runs.count += 1
        self._context.run(self._tasks.start_soon, self._run_and_release, run)
        self.run_started.notify()
        return run

    def has_only_queued_runs(self, key: SessionKey) -> bool:
        """Whether turns of ours wait in the session, for one that does not run here.

        That one is let in even past the limits, since they can free no room until it has ended.
        """
        runs = self._runs_of.get(key)
        if runs is None or runs.asking or not runs.holding:
            return False
        return all(run.record.status is TurnStatus.QUEUED for run in runs.holding.values())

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
            runs = self._runs_of[run.key]
            runs.asking.pop(run.claim, None)
            runs.holding.pop(run.claim, None)
            runs.count -= 1
            if not runs.count:
                del self._runs_of[run.key]
                self.cache.release(run.key)
            self._leave(run.key.tenant)
            if isinstance(run.log, ObservedLog):
                await self._report(run, run.log)

    async def _report(self, run: TurnRun, log: ObservedLog) -> None:
        """Tell the observers how a run went. Only a repeat of a turn that is not here waits."""
        if run.accepted:
            log.report(run.record.status)
            return
        watch, log.watch = log.watch, None
        if watch is None:
            return
        try:
            if not run.acceptance.is_settled:
                raise ClosedError
            repeated = run.acceptance.result()
        except Exception as refusal:
            watch.end(Outcome(None, error=refusal))
            return
        if (first := self.runs.get(repeated.claim)) and first.accepted:
            first.add_repeat(watch)
        else:
            await report_repeat(self._services, watch, run.acceptance.outcome.session, repeated)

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
            if isinstance(run.log, ObservedLog):
                run.log.report()

    def _leave(self, tenant: str) -> None:
        self._admission.leave(tenant)
        if not self._admission.total:
            self._emptied.notify()

    def _tell_runs(self, write: Write[Any], outcome: WriteOutcome) -> None:
        if runs := self._runs_of.get(write.key):
            claims = {turn.claim for turn in outcome.open_turns if turn.claim}
            for claim in sorted(claims):
                if claim in runs.asking:
                    runs.holding[claim] = runs.asking.pop(claim)
            for claim, run in list(runs.holding.items()):
                run.observe(outcome.session, outcome.open_turns)
                if claim not in claims:
                    del runs.holding[claim]
                # A run that was accepted after closing began may turn out to be resumable.
                elif self.is_closing and run.accepted and run.record.resume is not None:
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
        if request.request_id is None or (runs := self._runs_of.get(key)) is None:
            return None
        return next((run for run in runs.holding.values() if request.repeats(run.request)), None)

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
            run.end_quiet()
            if run.accepted and run.record.resume is not None:
                run.hand_over()

    async def drain(self) -> None:
        """Wait until every run has ended its turn or left it."""
        while self._admission.total:
            await self._emptied.wait()

    def interrupt_turns(self) -> None:
        for run in self.runs.values():
            run.interrupt()
        for call in self._stateless:
            call.stop(TurnStatus.INTERRUPTED)

    def close(self) -> None:
        """Refuse new turns even if the runtime was torn down, and free the cache."""
        self.is_closing = True
        self.cache.clear()

    def statistics(self) -> RegistryStatistics:
        cache = self.cache
        return RegistryStatistics(
            len(cache),
            cache.peak,
            len(self.runs),
            cache.loads,
            cache.evictions,
            cache_bytes=cache.idle_bytes,
            **self._totals,
        )
