"""What observers hear of a turn or a stateless call.

The run that does the work tells them, so a turn is observed in one process at a time, whoever reads
it. A request that repeats a turn has no work of its own, and hears what that turn's run does.
"""

from collections.abc import Sequence
from dataclasses import replace

from runtime.agent.agent import Agent, Handler
from runtime.errors import SessionRuntimeError
from runtime.metering.observers import Watch
from runtime.sessions import endings
from runtime.sessions.log import Reasoning, TurnLog
from runtime.sessions.request import TurnRequest
from runtime.sessions.services import Services
from runtime.values.fallback import Fallback
from runtime.values.identity import Identity
from runtime.values.keys import SessionKey
from runtime.values.messages import PromptMessage, Reply, TurnStatus, last_said
from runtime.values.observing import Operation, Outcome
from runtime.values.records import SessionRecord, TurnRecord

# Further repeats of one open turn end at once, with the status that it has then.
_MAX_REPEATS = 32


class ObservedLog(TurnLog):
    """A log that tells of its first text and its end. A runtime with no observers uses none."""

    __slots__ = ("_awaits_text", "_repeats", "watch")

    def __init__(self, max_bytes: int, watch: Watch[Outcome] | None) -> None:
        super().__init__(max_bytes)
        # A run that carries a turn on gets its watch only once it has won the turn.
        self.watch = watch
        self._repeats: list[Watch[Outcome]] = []
        self._awaits_text = True

    def text(self, piece: str) -> None:
        TurnLog.text(self, piece)
        if self._awaits_text and self.watch is not None:
            self._awaits_text = False
            for watch in (self.watch, *self._repeats):
                watch.first_text()

    def reasoning(self, piece: str) -> None:
        TurnLog.text(self, piece)
        self.items[-1] = Reasoning(piece)

    def add_repeat(self, watch: Watch[Outcome], status: TurnStatus) -> None:
        if not self._awaits_text:
            watch.first_text()
        if len(self._repeats) < _MAX_REPEATS:
            self._repeats.append(watch)
        else:
            watch.end(Outcome(status, turn=self.turn, repeat=True))

    def report(self, status: TurnStatus | None = None) -> None:
        """Call this when the run has stopped, with the `status` in which it left its turn."""
        if self.end is not None:
            outcome = Outcome(self.end.status, self.end.reply, self.end.error, self.turn or None)
        else:
            status = status if status is TurnStatus.WAITING else TurnStatus.QUEUED
            outcome = Outcome(status, turn=self.turn)
        if self.watch is not None:
            self.watch.end(outcome)
        for watch in self._repeats:
            watch.end(replace(outcome, repeat=True))
        # A handle may keep the log, and should not keep a request's context too.
        self.watch, self._repeats = None, []


def log_for(services: Services, watch: Watch[Outcome] | None) -> TurnLog:
    max_bytes = services.limits.max_reply_bytes
    return ObservedLog(max_bytes, watch) if services.observers else TurnLog(max_bytes)


async def report_repeat(
    services: Services, watch: Watch[Outcome], session: SessionRecord | None, turn: TurnRecord
) -> None:
    """End the watch of a request that repeats a turn which does not run here."""
    outcome = Outcome(turn.status, turn=turn.number, repeat=True)
    try:
        if session is not None:
            reader = services.reader(session.key)
            for stored in await reader.turns(session.id, turn.number, turn.number):
                outcome = replace(outcome, status=stored.record.status)
                if not stored.record.status.is_open:
                    text = last_said([row.content for row in stored.messages])
                    if isinstance(result := endings.to_outcome(stored.record, text), Reply):
                        outcome = replace(outcome, reply=result)
                    else:
                        outcome = replace(outcome, error=result)
    except SessionRuntimeError:
        pass  # The status alone must do.
    finally:
        watch.end(outcome)


def turn_operation(
    services: Services, key: SessionKey, request: TurnRequest, route: str, *, is_asked: bool
) -> Operation:
    return Operation(
        route=route,
        identity=Identity(key.tenant, key.user, key.source),
        conversation=key.conversation,
        messages=[{"role": "user", "content": request.question.text}] if is_asked else (),
        model=_model_name(request.agent or services.agent),
        request_id=request.request_id,
        sampling=request.sampling or {},
    )


def stateless_operation(
    services: Services, owner: Sequence[str], messages: Sequence[PromptMessage], agent: object
) -> Operation:
    return Operation(
        route="direct",
        identity=Identity(*owner),
        conversation=None,
        messages=[{"role": each.role.value, "content": each.text} for each in messages],
        model=_model_name(agent or services.agent),
    )


def _model_name(agent: object) -> str | None:
    if isinstance(agent, Agent):
        model = agent.model.models[0] if isinstance(agent.model, Fallback) else agent.model
        return model.endpoint.model
    return agent.name if isinstance(agent, Handler) else None
