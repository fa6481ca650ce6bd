"""The steps of a running turn: its tool calls and their results."""

from typing import TYPE_CHECKING

from runtime.agent.signatures import ToolContext
from runtime.sessions import endings
from runtime.sessions.log import TurnLog
from runtime.storage.writes import AddStep
from runtime.values.messages import NO_USAGE, PromptMessage, ToolCall, Usage
from runtime.values.records import PastTurn, TurnRecord, now

if TYPE_CHECKING:
    from runtime.sessions.registry import SessionRegistry
    from runtime.sessions.run import TurnRun


class TurnJournal:
    def __init__(self, registry: "SessionRegistry", run: "TurnRun") -> None:
        self.messages = [run.request.question]
        self.unstored_usage = NO_USAGE
        self._registry = registry
        self._run = run
        # The rows that we know to be stored.
        self._size = 1

    async def resume(self) -> None:
        """Take up what earlier attempts committed."""
        run = self._run
        number = run.record.number
        for turn in await self._registry.storage.turns(run.session.id, number, number):
            self._size = turn.record.size
            for row in turn.messages[1:]:
                self.messages.append(row.content)
                run.log.replay(row.attempt, row.seq, row.content)

    def begin_reply(self) -> TurnLog:
        self._run.log.begin(self._run.record.attempt, self._size)
        return self._run.log

    def spend(self, usage: Usage) -> None:
        self.unstored_usage += usage

    def context_for(self, call: ToolCall) -> ToolContext:
        run = self._run
        return ToolContext(run.entry.key, run.record.number, call.id, run.request.context)

    async def commit(self, message: PromptMessage) -> None:
        run = self._run
        step = AddStep(run.entry.key, run.claim, message, self.unstored_usage, now())
        receipt = self._registry.submit(step)
        self.unstored_usage = NO_USAGE
        # The text is now this step's, and a cancellation must not store it again.
        run.log.seal()
        if await receipt.wait() is None:
            raise endings.interrupted()

    def committed(self, message: PromptMessage, record: TurnRecord) -> None:
        """Called by the registry, in the order of the commits, even if nobody waits any more."""
        self.messages.append(message)
        self._size += 1
        if message.tool_calls:
            self._run.log.add_calls(message.tool_calls)
        else:
            self._run.log.replay(record.attempt, record.size - 1, message)

    def to_past(self, record: TurnRecord, last: PromptMessage | None) -> PastTurn | None:
        """The ended turn, or None if a step landed though its commit reported failure."""
        if record.size != self._size + (last is not None):
            return None
        return PastTurn.of(record, (*self.messages, last) if last else tuple(self.messages))
