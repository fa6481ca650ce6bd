"""The storage that all processes share, and what an onlooker sees happen in it."""

from math import inf

import trio

from runtime.storage.in_memory import MemoryStorage
from runtime.values.messages import TurnStatus
from tests.simulation.records import Attempt


class WatchedStorage(MemoryStorage):
    """Like the real databases, it also knows which process is of format 1."""

    def __init__(self, world):
        super().__init__()
        self._world = world
        self.processes = {}
        # For each session, the claim that is running and the index of its attempt.
        self._running = {}

    @property
    def has_open_turns(self):
        return any(
            turn.record.status.is_open for each in self._by_id.values() for turn in each.tail()
        )

    @property
    def _has_format_1(self):
        return any(self.processes[each].is_format_1 for each in self._alive_until)

    async def beat(self, process, *args, **kwargs):
        beat = await super().beat(process, *args, **kwargs)
        beat = beat._replace(dead=self._dead())
        return beat._replace(oldest_version=1) if self._has_format_1 else beat

    @property
    def detects_deaths(self):
        return self._world.setup.detects_deaths

    async def dead_processes(self):
        await trio.lowlevel.checkpoint()
        return self._dead()

    def _dead(self):
        known = self._alive_until if self.detects_deaths else ()
        crashed = (each for each in known if self.processes[each].has_crashed)
        return [each for each in crashed if not self.processes[each].is_format_1]

    async def claims_of_silent(self, now):
        claims = await super().claims_of_silent(now)
        for number, process in self.processes.items():
            if number in self._alive_until or process.has_crashed:
                continue
            if process.is_format_1:
                # Nothing is promised to one that comes back, so it stays away.
                process.crash()
            elif any(claim.process == number for _, claim in claims):
                # The writes that release its claims can land at any later time.
                process.note_mishap(until=inf)
        return claims

    def _save(self, ledger):
        super()._save(ledger)
        if self._has_format_1:
            records = self._world.records
            records.turns_beside_format_1 += [ledger.turns[each] for each in sorted(ledger.changed)]
            records.rows_beside_format_1 += ledger.new_rows

    def watch_attempts(self, key, outcome, writer, sent):
        """An attempt lasts for as long as its turn is running under one claim."""
        world, attempts = self._world, self._world.records.attempts
        turn = next((t for t in outcome.open_turns if t.status is TurnStatus.RUNNING), None)
        claim, index = self._running.get(key, (None, None))
        if claim == (turn and turn.claim):
            return
        if claim:
            attempts[index] = attempts[index]._replace(ended=world.tick())
            del self._running[key]
        if turn:
            self._running[key] = turn.claim, len(attempts)
            began = sent if turn.claim.process == writer else world.tick()
            name = self.processes[turn.claim.process].name
            attempts.append(Attempt(f"{outcome.session.id:016x}", turn.number, name, began, inf))
