"""Adopt the turns that no process has, and cancel the waiting turns whose time is up.

Storage keeps an index of the sessions whose first open turn has no claim. A sweep reads it tenant
by tenant, and each turn that it takes is a job, which lasts until the turn leaves this process.

Invariants:

- Only a session's first open turn is adopted. The commit that ends it offers the next one.
- Adopted turns take a bounded part of the process, and a tenant takes only its share of that part.
  So a restart with thousands of open turns leaves room for new ones, and for every tenant.
- At most one turn here is on its last attempt. If that turn kills the process, the others that
  died beside it before have not been started, and so keep their own last attempt.

Races:

- Several processes can pick the same turn. `Adopt` succeeds only if the turn is still as it was
  read, so one wins, and the others have lost a read and a write.
"""

import contextvars
import inspect
import logging
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup

from runtime.actors.supervisor import Supervisor
from runtime.agent.agent import AnyAgent, may_wait
from runtime.concurrency.cancellation import contain_cancellation
from runtime.concurrency.wakeup import Wakeup
from runtime.errors import ClosedError, OverloadedError
from runtime.jobs.queue import JobQueue, QueuePolicy, RunResult
from runtime.scheduler.admission import Admission
from runtime.sessions.parts import Parts
from runtime.sessions.recipients import OnResume
from runtime.sessions.request import TurnRequest
from runtime.sessions.run import TurnRun
from runtime.sessions.turn import Turn
from runtime.storage.base import Write, WriteOutcome
from runtime.storage.resume_writes import UNNAMED, Adopt, Expire, GiveUp, Suspend
from runtime.storage.writes import Release
from runtime.values.keys import SessionKey
from runtime.values.records import StoredTurn, Unclaimed, now

logger = logging.getLogger("runtime")

SWEEP_INTERVAL = 0.4
# Expiry, and the turns of runtimes without `resume`, need not be found as quickly.
SLOW_SWEEP_INTERVAL = 2.0
_PAGE = 64
# How many of one tenant's turns are taken before the next tenant's.
_AT_A_TIME = 8


class _Candidate(NamedTuple):
    key: SessionKey
    session_id: int
    number: int
    deaths: int

    @property
    def job_key(self) -> tuple[int, int]:
        return self.session_id, self.number


class Adopter:
    """It sweeps only in a runtime that can resume or wait, or that has met an unclaimed turn."""

    def __init__(self, actors: Supervisor, parts: Parts, tasks: TaskGroup) -> None:
        services = parts.services
        self._parts = parts
        self._services = services
        self._registry = parts.registry
        self._resume = services.resume
        self._tasks = tasks
        self._context = contextvars.copy_context()
        # Twice the slots, since a turn that runs a tool holds none.
        limits = services.limits
        self._max_turns = max(min(2 * limits.max_concurrency, limits.max_pending // 2), 1)
        policy = QueuePolicy(
            max_jobs=self._max_turns,
            max_jobs_of_tenant=self._max_turns,
            sweep_interval=SWEEP_INTERVAL if self._resume else SLOW_SWEEP_INTERVAL,
        )
        self._queue = JobQueue[_Candidate]("adopter", actors, policy, self._adopt, self._sweep)
        self._last_tenant: dict[str, str | None] = {}
        self._slow_sweep_at = 0.0
        # Whether a sweep left turns behind for lack of room.
        self._has_backlog = False
        # The latest job that was given the one place for a turn on its last attempt.
        self._last_attempt: tuple[int, int] | None = None
        # The turns whose `on_resume` is running.
        self._announcing: set[tuple[int, int]] = set()
        self._announcing_room = Admission(limits)
        self._announced = Wakeup()
        services.commits.subscribe(self._on_commit)
        if self._resume or not isinstance(services.agent, AnyAgent) or may_wait(services.agent):
            self._queue.start()

    def _on_commit(self, write: Write[Any], outcome: WriteOutcome) -> None:
        if not outcome.open_turns or (turn := outcome.open_turns[0]).claim or not outcome.session:
            return
        self._queue.start()
        if not turn.is_suspended or turn.resume not in self._names():
            return
        if isinstance(write, Suspend) and write.began:
            return  # Storage failed or we are closing. Trying at once would only use up attempts.
        candidate = _Candidate(write.key, outcome.session.id, turn.number, turn.deaths)
        # A dead process's turns come all at once, in no fair order, so they are left to a sweep.
        # But a sweep may never reach one that holds up turns of ours, if those leave no room.
        is_in_crowd = isinstance(write, Release) or self._has_backlog
        can_wait = is_in_crowd and not self._registry.has_only_queued_runs(write.key)
        if can_wait or not self._has_room(candidate):
            self._slow_sweep_at = 0.0
            self._queue.sweep_now()
        else:
            self._queue.request(candidate)

    def _names(self) -> tuple[str, ...]:
        return (self._resume.name, UNNAMED) if self._resume else (UNNAMED,)

    async def _sweep(self) -> None:
        if self._registry.is_closing:
            return
        is_slow_sweep = not self._resume or anyio.current_time() >= self._slow_sweep_at
        left_some = False
        for name in self._names():
            if name != UNNAMED or is_slow_sweep or self._has_backlog:
                left_some |= await self._sweep_queue(name)
        self._has_backlog = left_some
        if is_slow_sweep:
            self._slow_sweep_at = anyio.current_time() + SLOW_SWEEP_INTERVAL
            while overdue := await self._services.storage.overdue(now(), _PAGE):
                writes = [Expire(each.key, now()) for each in overdue]
                if not any(await self._services.submit_all(writes)):
                    break

    async def _sweep_queue(self, name: str) -> bool:
        """Go round the tenants, from where the last sweep stopped, until a round takes nothing.

        Return whether some turns may have been left behind.
        """
        left_some = False
        offered: set[tuple[int, int]] = set()
        # The first round may start in the middle, and so does not count as a whole one.
        offered_before_round = -1 if self._last_tenant.get(name) else 0
        while True:
            page = await self._read_page(name)
            for tenant, entries in groupby(page, lambda entry: entry.key.tenant):
                if self._queue.count() >= self._max_turns:
                    return True
                self._last_tenant[name] = tenant
                candidates = [_Candidate(e.key, e.session_id, e.number, e.deaths) for e in entries]
                left_some |= self._offer_some(candidates, offered)
            if len(page) < _PAGE:
                self._last_tenant[name] = None
            else:
                left_some = True
            if self._last_tenant[name] is None:
                if len(offered) == offered_before_round:
                    return left_some
                offered_before_round = len(offered)

    async def _read_page(self, name: str) -> list[Unclaimed]:
        """Read on past last attempts, of which one is enough, so that they hide no other turn."""
        storage, after = self._services.storage, self._last_tenant.get(name)
        read = await storage.unclaimed(name, after_tenant=after, limit=_PAGE)
        page: list[Unclaimed] = []
        tenants_with_last: set[str] = set()
        while True:
            for entry in read:
                if self._is_last_attempt(entry.deaths):
                    if entry.key.tenant in tenants_with_last:
                        continue
                    tenants_with_last.add(entry.key.tenant)
                page.append(entry)
            if len(read) < _PAGE or len(page) >= _PAGE:
                return page
            read = await storage.unclaimed(name, after=read[-1].key, limit=_PAGE)

    def _offer_some(self, candidates: list[_Candidate], offered: set[tuple[int, int]]) -> bool:
        """Start a few of one tenant's jobs. Return whether any lacked room."""
        taken, lacked_room = 0, False
        for candidate in candidates:
            if taken == _AT_A_TIME or candidate.job_key in offered:
                continue
            if not self._has_room(candidate):
                lacked_room = True
            elif self._queue.offer(candidate):
                offered.add(candidate.job_key)
                self._reserve_if_last(candidate)
                taken += 1
        return lacked_room

    def _has_room(self, candidate: _Candidate) -> bool:
        if self._must_wait_as_last(candidate) or not self._can_announce(candidate.key.tenant):
            return False
        own = self._queue.count(candidate.key.tenant)
        left_by_others = self._max_turns - (self._queue.count() - own)
        share = max(1, self._services.limits.tenant_share * left_by_others)
        return own + 1 <= share and self._registry.has_room(candidate.key)

    def _can_announce(self, tenant: str) -> bool:
        """A call of `on_resume` can outlast its job, so those calls have a bound of their own."""
        try:
            self._announcing_room.check(tenant)
        except OverloadedError:
            return False
        return True

    def _must_wait_as_last(self, candidate: _Candidate) -> bool:
        is_taken = self._last_attempt != candidate.job_key and self._queue.has_job(
            self._last_attempt
        )
        return is_taken and self._is_last_attempt(candidate.deaths)

    def _reserve_if_last(self, candidate: _Candidate) -> None:
        if self._is_last_attempt(candidate.deaths):
            self._last_attempt = candidate.job_key

    def _is_last_attempt(self, deaths: int) -> bool:
        return self._resume is not None and 0 < deaths == self._resume.max_attempts - 1

    async def _adopt(self, candidate: _Candidate) -> RunResult:
        key, session_id, number, _ = candidate
        for turn in await self._services.storage.turns(session_id, number, number):
            record = turn.record
            if not record.is_suspended or record.resume not in self._names():
                break
            can_tune = self._services.tune is not None
            request, missing = TurnRequest.rebuild(turn, self._resume, can_tune=can_tune)
            if reason := self._reason_to_give_up(turn, missing):
                if await self._services.submit(
                    GiveUp(key, session_id, record, reason, now())
                ).wait():
                    logger.warning("Turn %d of %r: %s", number, key, reason)
            elif not await self._run(candidate, turn, request):
                break
            if self._has_backlog:
                self._queue.sweep_now()
        return RunResult.DONE

    def _reason_to_give_up(self, turn: StoredTurn, missing: str | None) -> str | None:
        if self._resume and turn.record.deaths >= self._resume.max_attempts:
            return (
                f"The turn was given up, after {turn.record.deaths} attempts that died with their "
                "process or lost their storage."
            )
        if missing:
            return f"The turn was given up, because its {missing} could not be rebuilt."
        return None

    async def _run(self, candidate: _Candidate, turn: StoredTurn, request: TurnRequest) -> bool:
        """Claim the turn, and return when it has left this process. Return whether it came."""
        candidate = candidate._replace(deaths=turn.record.deaths)
        if self._must_wait_as_last(candidate):
            self._has_backlog = True
            return False
        self._reserve_if_last(candidate)
        on_resume = self._resume and self._resume.on_resume
        adopt = partial(
            Adopt,
            candidate.key,
            candidate.session_id,
            turn.record,
            at=now(),
            delivers=bool(on_resume),
        )
        try:
            run = self._registry.start_run(candidate.key, request, adopt)
        except (OverloadedError, ClosedError):
            return False
        await run.acceptance.settled()
        if run.accepted and self._has_backlog:
            self._queue.sweep_now()  # The turn has left the index, so the next ones show.
        # If we adopt a turn twice, the first call is still following it.
        if run.accepted and on_resume and candidate.job_key not in self._announcing:
            self._announcing.add(candidate.job_key)
            self._announcing_room.enter(run.key.tenant)
            self._context.run(self._tasks.start_soon, self._announce, on_resume, run)
        await run.log.wait_for_end()
        return run.accepted

    async def _announce(self, on_resume: Callable[[SessionKey, Turn], Any], run: TurnRun) -> None:
        try:
            with contain_cancellation():
                turn = Turn(self._parts, run, recipient=OnResume(run.claim.process))
                if inspect.isawaitable(called := on_resume(run.key, turn)):
                    await called
        except Exception as error:
            # A turn that is handed on again is announced by its next process.
            if not (isinstance(error, ClosedError) and self._registry.is_closing):
                logger.exception("on_resume failed for turn %d of %r", run.record.number, run.key)
        finally:
            self._announcing.remove((run.session.id, run.record.number))
            self._announcing_room.leave(run.key.tenant)
            self._announced.notify()

    async def drain(self) -> None:
        """Wait for the calls of `on_resume`, which may be delivering replies."""
        while self._announcing:
            await self._announced.wait()
