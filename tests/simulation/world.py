"""What all of one seed's processes share, and the faults that strike them."""

import random
from collections import Counter
from itertools import count

import trio

from runtime.storage.in_memory import MemoryStorage
from tests.simulation.records import Records

# Longer than the silence after which a process is given up, and shorter.
_SPELLS = (1, 7, 14, 14)


class World:
    """Each seed draws its own rates, so that some runs are calm and some have one fault often."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        # The nursery that outlives each process.
        self.tasks = None
        self.storage = MemoryStorage()
        self.records = Records()
        self.trace = []
        self.tally = Counter()
        self.processes = []
        self.tick = count(1).__next__
        self.calm = self.over = False
        self.outage_ends = 0
        # Model calls, tool calls and late commits.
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
        fault = self.random.choice(("crash", "crash", "restart", "pause", "pause", "outage"))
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
