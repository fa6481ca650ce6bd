"""Offer a load to a target, and time each turn."""

import random
import time
from collections import Counter
from collections.abc import Iterator

import anyio

from runtime.bench.checks import Checker, Transcript
from runtime.bench.histogram import Histogram
from runtime.bench.markers import read_report
from runtime.bench.plan import Load
from runtime.bench.target import Target, TargetError


class LoadGenerator:
    def __init__(self, load: Load, target: Target, checker: Checker) -> None:
        self._load = load
        self._target = target
        self._checker = checker
        self.latencies = {name: Histogram() for name in ("queued", "first_token", "gap", "turn")}
        self.recent_first_tokens = Histogram()
        self.errors: Counter[str] = Counter()
        self.completed = 0
        self.open_turns = 0
        self.held_back = 0  # Turns that fell due while their session was still busy.

    async def run(self) -> None:
        load, start = self._load, time.monotonic()
        async with anyio.create_task_group() as tasks:
            if load.rate:
                for index in range(load.sessions):
                    await _sleep_until(start + index / load.rate)
                    tasks.start_soon(self._on_schedule, index, start, load.rate)
            else:
                indexes = iter(range(load.sessions))
                for _ in range(int(load.level)):
                    tasks.start_soon(self._in_a_loop, indexes)

    async def _on_schedule(self, index: int, start: float, rate: float) -> None:
        """The schedule never slips: a turn that had to start late is charged for the wait."""
        load = self._load
        own = self._checker.open(index % load.tenants)
        for turn in range(load.turns):
            planned = start + (turn * load.sessions + index) / rate
            self.held_back += turn > 0 and time.monotonic() > planned
            await _sleep_until(planned)
            await self._take_turn(own, planned)

    async def _in_a_loop(self, indexes: Iterator[int]) -> None:
        load = self._load
        for index in indexes:
            own = self._checker.open(index % load.tenants)
            for _ in range(load.turns):
                # Varied, so that sessions do not move in step.
                await anyio.sleep(random.uniform(0, 2 * load.think))
                await self._take_turn(own, time.monotonic())

    async def _take_turn(self, own: Transcript, start: float) -> None:
        latencies, pieces, last = self.latencies, list[str](), start
        add_gap = latencies["gap"].add
        has_begun = False  # A restart empties `pieces`, but a turn has only one first token.

        def on_text(piece: str) -> None:
            nonlocal last, has_begun
            now = time.monotonic()
            if has_begun:
                add_gap(now - last)
            else:
                latencies["first_token"].add(now - start)
                self.recent_first_tokens.add(now - start)
            pieces.append(piece)
            last, has_begun = now, True

        own.asked += 1
        self.open_turns += 1
        try:
            question = self._checker.question(own, own.asked)
            called = await self._target.ask(own, question, on_text, pieces.clear)
        except TargetError as error:
            self.errors[error.kind] += 1
            return
        finally:
            self.open_turns -= 1
        latencies["turn"].add(time.monotonic() - start)
        self.completed += 1
        text = "".join(pieces)
        report = read_report(text)
        # The scripted model runs on this machine, so its monotonic clock is the same as ours.
        if called := called or (report.at if report else None):
            latencies["queued"].add(called - start)
        self._checker.reply(own, text, report)


async def _sleep_until(moment: float) -> None:
    # uvloop's timers round to a millisecond, and so can fire early.
    while (left := moment - time.monotonic()) > 0:  # noqa: ASYNC110
        await anyio.sleep(left)
