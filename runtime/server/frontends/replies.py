"""What every encoder must know of a turn's events: its calls, and which text was taken back."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from runtime import (
    DecisionEvent,
    EndEvent,
    Event,
    Message,
    PendingCall,
    Position,
    ReasoningEvent,
    RestartEvent,
    Role,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
    WaitingEvent,
)

Piece = TextEvent | ReasoningEvent
HIDDEN_ERROR = "The tool failed."
NO_RESULT = "The turn ended before this call had a result."


def turns_of(
    stored: Iterable[Message], reveal: Container[str]
) -> Iterator[tuple[list[Message], list[Message]]]:
    """Give each turn's messages, and those of them that are shown before its reply."""
    shown = (Role.USER, Role.SYSTEM) if "system" in reveal else (Role.USER,)
    for _, group in groupby(stored, lambda message: message.turn):
        turn = list(group)
        yield turn, [each for each in turn if each.role in shown]


def restarts(event: Event, attempt: int) -> bool:
    """Whether `event` takes back the pieces that `attempt` wrote since its last other event.

    A failed turn that is tried again has no `RestartEvent`. Only its attempt rises.
    """
    return not isinstance(event, EndEvent) and (
        isinstance(event, RestartEvent) or event.position.attempt > attempt
    )


def compact(events: Iterable[Event]) -> list[Event]:
    """Drop the pieces that a later one of these events takes back, and join the neighbours."""
    kept: list[Event] = []
    for event in events:
        while kept and isinstance(kept[-1], Piece) and restarts(event, kept[-1].position.attempt):
            kept.pop()
        kept.append(event)
    joined: list[Event] = []
    for _, group in groupby(kept, lambda event: (type(event), event.position[:3])):
        run = list(group)
        if isinstance(last := run[-1], Piece):
            text = "".join(each.text for each in run if isinstance(each, Piece))
            run = [type(last)(last.position, text)]
        joined += run
    return joined


@dataclass(slots=True)
class Call:
    """A tool call. Its `id` is unique in the session, which the model's own is not."""

    id: str
    name: str
    arguments: str
    model_id: str
    # The latest wait for it, where that began, and how it was decided.
    pending: PendingCall | None = None
    waited_at: Position | None = None
    decision: str | None = None

    @property
    def is_the_users(self) -> bool:
        """Whether the session's user is, or was, asked to approve it or to run it."""
        return self.pending is not None and self.pending.by == "user"

    @property
    def is_run_by_client(self) -> bool:
        return self.pending is not None and self.pending.kind == "answer"

    def shows_arguments(self, reveal: Container[str]) -> bool:
        return "tools" in reveal or self.is_the_users

    def shows_result(self, reveal: Container[str]) -> bool:
        return "tools" in reveal or self.is_run_by_client


class Calls:
    """The calls of one turn, as far as its events have been taken."""

    def __init__(self) -> None:
        self.by_id: dict[str, Call] = {}
        # Every wait, by the id that a decision names.
        self.by_pending_id: dict[str, Call] = {}
        self._unfinished: list[Call] = []

    def take(self, event: Event) -> list[Call]:
        """Return the calls that the event is about."""
        match event:
            case ToolCallEvent(position=at, call=made):
                id = f"call-{at.turn}-{at.message}-{at.offset}"
                call = self.by_id[id] = Call(id, made.name, made.arguments, made.id)
                self._unfinished.append(call)
                return [call]
            case ToolResultEvent() if found := self._find(event.call_id):
                self._unfinished.remove(found)
                return [found]
            case WaitingEvent():
                waiting = [(self._find(each.call_id), each) for each in event.calls]
                for asked, pending in waiting:
                    if asked:
                        asked.pending, asked.waited_at = pending, event.position
                        asked.decision = None
                        self.by_pending_id[pending.id] = asked
                return [asked for asked, _ in waiting if asked]
            case DecisionEvent() if decided := self.by_pending_id.get(event.id):
                decided.decision = event.decision
                return [decided]
            case EndEvent():
                unfinished, self._unfinished = self._unfinished, []
                return unfinished
        return []

    def _find(self, model_id: str) -> Call | None:
        return next((call for call in self._unfinished if call.model_id == model_id), None)

    @property
    def awaiting_user(self) -> list[Call]:
        return [call for call in self._unfinished if call.is_the_users and not call.decision]
