"""A reply as text alone, for the routes whose protocols know nothing of turns."""

import logging
from collections.abc import Awaitable, Callable
from typing import Self

from runtime import (
    ClosedError,
    ConflictError,
    EndEvent,
    Event,
    Reply,
    ReplyStream,
    RestartEvent,
    StorageError,
    TextEvent,
    ToolCallEvent,
    Turn,
    TurnStatus,
    WaitingEvent,
)
from runtime.server.errors import StillOpenError
from runtime.server.streaming import first_of

log = logging.getLogger("runtime.server")

# The header of a response to a request that began nothing, since an earlier one had its key.
REPLAYED = "Idempotent-Replayed"


class RelayedReply:
    """Gives a reply's text in pieces. After the last, there is a `reply` or its error is raised.

    It raises `StillOpenError` where its reader cannot follow a turn: into a wait for a decision,
    into another process, or past a restart that takes back text which was given. `until_held_up`
    returns the number of a waiting turn that the turn is queued behind.
    """

    reply: Reply

    def __init__(
        self,
        stream: ReplyStream,
        until_held_up: Callable[[], Awaitable[int]] | None = None,
        *,
        can_repeat: bool = False,
    ) -> None:
        self.stream = stream
        self.turn = stream if isinstance(stream, Turn) else None
        # Whether the turn is meant to go on without this reader.
        self.is_left_open = False
        self._events = stream.events()
        self._until_held_up = until_held_up
        self._can_repeat = can_repeat
        # Whether text has been given that a restart would take back.
        self._gave_draft = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        turn = self.turn
        while True:
            try:
                if turn is not None and turn.status is TurnStatus.QUEUED:
                    event = await first_of(self._events.__anext__, self._refuse_once_held_up)
                else:
                    event = await anext(self._events)
            except ClosedError as error:
                raise self._leave(503, "closed", "The server is stopping.") from error
            except StorageError as error:
                why = "The server's storage failed."
                raise self._leave(503, "storage_unavailable", why) from error
            match event:
                case TextEvent():
                    self._gave_draft = True
                    return event.text
                case ToolCallEvent():
                    self._gave_draft = False
                case RestartEvent() if self._gave_draft:
                    why = "The reply was begun again, so discard its text so far."
                    raise self._leave(503, "restarted", why)
                # A repeated request also reads the waits that are over.
                case WaitingEvent() if turn is not None and turn.status is TurnStatus.WAITING:
                    raise self._leave(409, "waiting", "A tool call waits for a decision.")
                case EndEvent():
                    if turn is not None and (later := turn.merged_into):
                        raise ConflictError(f"The turn was merged. Read turn {later} instead.")
                    self.reply = await self.stream.result()

    @property
    def headers(self) -> dict[str, str]:
        return {REPLAYED: "true"} if self.turn is not None and self.turn.is_repeat else {}

    async def finish(self) -> Reply:
        async for _ in self:
            self._gave_draft = False
        return self.reply

    async def _refuse_once_held_up(self) -> Event:
        assert self._until_held_up is not None
        number = await self._until_held_up()
        raise self._leave(409, "waiting", f"Turn {number} waits for a decision.")

    def _leave(self, status: int, code: str, why: str) -> StillOpenError:
        assert self.turn is not None  # A call with no session has its errors in its `EndEvent`.
        self.is_left_open = True
        return StillOpenError(status, code, why, self.turn.number, self._can_repeat)
