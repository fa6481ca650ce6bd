"""What all of one seed's processes share, and the faults that strike them."""

import random
from collections import Counter
from itertools import count
from typing import NamedTuple

import trio

from tests.simulation.records import Records
from tests.simulation.storage import WatchedStorage

# Longer than the silence after which a process is given up, and shorter.
_SPELLS = (1, 7, 14, 14)


class Setup(NamedTuple):
    """How a seed's runtimes are opened."""

    # With a window, the agent forgets. Without, its summaries and digests keep every word.
    window: int
    summaries: bool
    # The name under which each of up to three runtimes resumes turns, if it does.
    resume_names: tuple[str | None, ...]
    rebuilds_contexts: bool
    has_tools_that_wait: bool
    has_format_1: bool
    # Whether storage knows at once that a process has crashed, as SQLite does.
    detects_deaths: bool

    @classmethod
    def draw(cls, choice):
        plain, resuming = (None, None, None), ("app", "app", "app")
        mixed = choice((("app", None, "app"), ("app", "other", None)))
        return cls(
            window=choice((0, 0, 0, 6)),
            summaries=choice((True, False)),
            resume_names=choice((plain, plain, resuming, resuming, mixed))[: choice((1, 2, 2, 3))],
            rebuilds_contexts=choice((True, True, False)),
            has_tools_that_wait=choice((True, False)),
            has_format_1=choice((True, *[False] * 7)),
            detects_deaths=choice((True, False, False)),
        )


class World:
    """Each seed draws its own rates, so that some runs are calm and some have one fault often."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        # A replaced turn ends early, so the other seeds are better at finding the other bugs.
        self.has_edits = seed % 5 == 4
        self.has_bursts = seed % 10 in (4, 8)
        self.has_feeds = seed % 10 in (2, 4)
        # The nursery that outlives each process.
        self.tasks = None
        self.setup = Setup.draw(self.random.choice)
        # Format 1 has no handlers, and none can store a step beside it.
        self.has_handlers = seed % 8 == 4 and not self.setup.has_format_1
        self.storage = WatchedStorage(self)
        self.records = Records(max_attempts=self.random.choice((1, 2, 3, 3)))
        # The question that kills each process that answers it, even once the faults have stopped.
        self.killer = None
        self.trace = []
        self.tally = Counter()
        self.processes = []
        self.tick = count(1).__next__
        self.calm = self.over = False
        self.outage_ends = 0
        # Model calls, tool calls, late commits and reviewers.
        self.in_flight = 0
        self._rates = {}
        self._strikes_left = self.random.choice((0, 1, 2, 3))

    def note(self, kind, *details):
        self.tally[kind] += 1
        self.trace.append((trio.current_time(), kind, *details))

    def happens(self, fault, rate):
        """Whether `fault` happens now. Over all seeds it does at about `rate`."""
        if fault not in self._rates:
            self._rates[fault] = rate * self.random.choice((0, 0, 1, 3))
        if self.calm or self.random.random() >= self._rates[fault]:
            return False
        self.note(fault)
        return True

    async def dawdle(self, *seconds):
        # Few and round values, so that many things fall due at one instant and race.
        if delay := self.random.choice(seconds):
            await trio.sleep(delay)

    def maybe_strike(self, process):
        """Called where `process` is in the middle of something, which is where faults matter."""
        if self.calm or not self._strikes_left or self.random.random() > 0.04:
            return
        self._strikes_left -= 1
        fault = self.random.choice(("crash", "restart", "pause") * 2 + ("outage",))
        self.note(fault, process.name)
        until = trio.current_time() + self.random.choice(_SPELLS)
        if fault == "crash":
            process.crash()
        elif fault == "restart":
            process.leave.set()
        elif fault == "pause":
            process.pause_ends = until
        else:
            self.outage_ends = until
