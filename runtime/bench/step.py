"""Run one load: generate it, watch it, check what was stored, and delete that."""

import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Protocol

import anyio

from runtime.bench.checks import Checker, Transcript
from runtime.bench.generator import LoadGenerator
from runtime.bench.histogram import Histogram
from runtime.bench.machine import resident_bytes
from runtime.bench.plan import Load
from runtime.bench.results import Sample, Step
from runtime.bench.scripted import CpuPressure, ScriptedProcess
from runtime.bench.target import Target, TargetError

_TICK = 0.05
_INTERVAL = 0.25
_MAX_MOMENTS = 240
_CHECKS_AT_ONCE = 16
# The report warns past these shares: of a core used, of turns that started late because their
# session was busy, and of the time by which timers were late.
_BUSY = 0.85
_HELD_BACK = 0.05
_LATE = 0.2


class Watcher(Protocol):
    stopped: bool

    def show(self, load: Load, completed: int, failed: int, note: str) -> None: ...


class _Sampler:
    """Keeps the timeline, and stops the load when the watcher asks."""

    def __init__(self, load: Load, generator: LoadGenerator, watcher: Watcher) -> None:
        self._load = load
        self._generator = generator
        self._watcher = watcher
        self.start = time.monotonic()
        self._last = (self.start, time.process_time(), 0)
        # Where the latest sample's interval began, and its first tokens.
        self._sampled = self._last, Histogram()
        self._interval = _INTERVAL
        self.timeline: list[Sample] = []
        self.late = 0.0
        self.memory_peak = 0

    async def run(self, scope: anyio.CancelScope) -> None:
        generator = self._generator
        while not self._watcher.stopped:
            due = time.monotonic() + _TICK
            await anyio.sleep(_TICK)
            now = time.monotonic()
            self.late += max(0, now - due)
            if now - self._last[0] >= self._interval:
                self._sample(now)
            note = f"{generator.open_turns} open"
            self._watcher.show(self._load, generator.completed, generator.errors.total(), note)
        scope.cancel()

    def finish(self) -> float:
        """Sample the last interval, and return the seconds of the whole load."""
        now = time.monotonic()
        # A sliver of time would show as a spike, so it joins the interval before it.
        if self.timeline and now - self._last[0] < self._interval / 2:
            self.timeline.pop()
            self._last, first_tokens = self._sampled
            self._generator.recent_first_tokens.merge(first_tokens)
        if now > self._last[0]:
            self._sample(now)
        return now - self.start

    def _sample(self, now: float) -> None:
        generator, (then, cpu, completed) = self._generator, self._last
        self._last = (now, time.process_time(), generator.completed)
        recent, generator.recent_first_tokens = generator.recent_first_tokens, Histogram()
        self._sampled = (then, cpu, completed), recent
        moment = Sample(
            at=now - self.start,
            turns_per_second=(generator.completed - completed) / (now - then),
            failed_so_far=generator.errors.total(),
            open_turns=generator.open_turns,
            first_token_p95=recent.percentile(95),
            cpu_share=(self._last[1] - cpu) / (now - then),
            memory=resident_bytes(),
        )
        self.memory_peak = max(self.memory_peak, moment.memory or 0)
        self.timeline.append(moment)
        # Intervals lengthen with the run, so that an hour is still about a thousand moments.
        self._interval = max(_INTERVAL, moment.at / _MAX_MOMENTS)


async def run_step(
    load: Load,
    target: Target,
    checker: Checker,
    scripted: ScriptedProcess | None,
    watcher: Watcher,
) -> Step:
    generator = LoadGenerator(load, target, checker)
    warnings: list[str] = []
    try:
        model_before, before = await _cpu_pressure(scripted), await target.resource_use()
        sampler, cpu = _Sampler(load, generator, watcher), time.process_time()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(sampler.run, tasks.cancel_scope)
            await generator.run()
            tasks.cancel_scope.cancel()
        seconds, own = sampler.finish(), CpuPressure(time.process_time() - cpu, sampler.late)
        after, model_after = await target.resource_use(), await _cpu_pressure(scripted)
        model = CpuPressure(
            model_after.cpu - model_before.cpu, model_after.late - model_before.late
        )
        warnings += bottlenecks(seconds, own, model, target.shares_process)
        if generator.held_back > _HELD_BACK * (generator.completed + generator.errors.total()):
            warnings.append(
                f"{generator.held_back} turns fell due while their session was still busy, and "
                "that wait is in their latency. If the target kept up, raise --sessions."
            )

        async def check(transcript: Transcript) -> None:
            checker.history(transcript, await target.history(transcript))

        watcher.show(load, generator.completed, generator.errors.total(), "checking")
        checker.checks.unread = len(await _for_each(check, checker.transcripts.values()))
    finally:
        if left := await _for_each(target.delete, checker.transcripts.values()):
            warnings.append(f"{len(left)} sessions could not be deleted, such as {left[0].name}.")
    peak = after.memory and max(after.memory, sampler.memory_peak)
    return Step(
        load=load,
        seconds=seconds,
        completed=generator.completed,
        errors=dict(generator.errors.most_common()),
        latencies={name: each.spread() for name, each in generator.latencies.items() if each.count},
        cpu=None if before.cpu is None or after.cpu is None else after.cpu - before.cpu,
        memory_before=before.memory,
        memory_peak=peak,
        disk=None if before.disk is None or after.disk is None else after.disk - before.disk,
        checks=checker.checks,
        warnings=warnings,
        timeline=sampler.timeline,
    )


def bottlenecks(
    seconds: float, own: CpuPressure, model: CpuPressure, shares_process: bool
) -> Iterator[str]:
    """Warn of a process that was short of CPU, whether by its own use or by its neighbours'."""
    ours = (
        "The process that holds both the runtime and the load generator was the limit"
        if shares_process
        else "The load generator was the limit, so the server may hold more"
    )
    theirs = "The scripted model was the limit, so the runtime may hold more"
    for who, (cpu, late) in ((ours, own), (theirs, model)):
        if cpu > _BUSY * seconds or late > _LATE * seconds:
            yield (
                f"{who}: it used {cpu / seconds:.0%} of a core, "
                f"and was behind its timers {min(late / seconds, 1):.0%} of the time."
            )


async def _cpu_pressure(scripted: ScriptedProcess | None) -> CpuPressure:
    return await anyio.to_thread.run_sync(scripted.cpu_pressure) if scripted else CpuPressure(0, 0)


async def _for_each(
    action: Callable[[Transcript], Awaitable[None]], transcripts: Iterable[Transcript]
) -> list[Transcript]:
    """Run `action` on each transcript, a few at a time. Return those for which it failed."""
    pending, failed = iter(transcripts), []

    async def work() -> None:
        for transcript in pending:
            try:
                await action(transcript)
            except TargetError:
                failed.append(transcript)

    async with anyio.create_task_group() as tasks:
        for _ in range(_CHECKS_AT_ONCE):
            tasks.start_soon(work)
    return failed
