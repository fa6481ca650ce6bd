"""The routes of feeds. One response can carry several, since a browser allows few connections.

An event's id holds the position of each feed of its response, in order, with commas between them.
"""

from collections.abc import AsyncGenerator, Container, Sequence
from typing import Annotated, Any

import anyio
from anyio.streams.memory import MemoryObjectSendStream
from fastapi import APIRouter, Header, Query, Response
from starlette.types import Receive, Scope, Send

from runtime import (
    Change,
    ChangeFeed,
    ClosedError,
    InvalidInputError,
    ReasoningEvent,
    SessionDeletedEvent,
    SessionEvent,
    SessionFeed,
    StorageError,
    TextEvent,
    TurnStartedEvent,
)
from runtime.server import turns
from runtime.server.caller import Admitted, Caller, UntilSent
from runtime.server.errors import FieldError
from runtime.server.route import report
from runtime.server.service import Service
from runtime.server.sessions import SESSION
from runtime.server.streaming import EventStream, frame, media
from runtime.server.views import MessageView, SessionView

MAX_SESSIONS = 16

LastEventId = Annotated[str | None, Header(alias="Last-Event-ID")]
_AFTER = "An event's `position`, or a turn's number. `Last-Event-ID` overrides it."
# A session's name and its feed, or None and the feed of the list.
_Source = tuple[str | None, SessionFeed | ChangeFeed]
_Item = tuple[int, SessionEvent | Change]


async def stream_session(
    caller: Admitted,
    stack: UntilSent,
    conversation: str,
    after: Annotated[str, Query(description=_AFTER)] = "",
    last_id: LastEventId = None,
) -> Response:
    """The events of one turn after another, each turn's after a `turn` event."""
    return await _respond(caller, stack, [(conversation, after)], last_id)


async def stream_changes(
    caller: Admitted, stack: UntilSent, last_id: LastEventId = None
) -> Response:
    """A `change` event for each session that is created, renamed, updated or deleted."""
    return await _respond(caller, stack, [(None, "")], last_id)


async def stream_feeds(
    caller: Admitted,
    stack: UntilSent,
    *,
    changes: Annotated[bool, Query(description="Include the changes to the list.")] = False,
    session: Annotated[tuple[str, ...], Query(max_length=MAX_SESSIONS)] = (),
    after: Annotated[
        tuple[str, ...],
        Query(max_length=MAX_SESSIONS, description=f"One for each `session`. {_AFTER}"),
    ] = (),
    last_id: LastEventId = None,
) -> Response:
    """The feeds of several sessions, and the changes to the list, on one connection."""
    if not session and not changes:
        raise FieldError("session", "Name a session, or ask for changes=true.")
    if after and len(after) != len(session):
        raise FieldError("after", "Give one for each session. An empty one means from now.")
    if len({caller.session(name).key for name in session}) < len(session):
        raise FieldError("session", "Name each session once.")
    wanted = zip(session, after or [""] * len(session), strict=True)
    return await _respond(caller, stack, [*wanted, *[(None, "")] * changes], last_id)


async def _respond(
    caller: Caller,
    stack: UntilSent,
    wanted: Sequence[tuple[str | None, str]],
    last_id: str | None,
) -> Response:
    service = caller.service
    if service.stopping.is_set():
        raise ClosedError
    positions = last_id.split(",") if last_id else [after for _, after in wanted]
    if len(positions) != len(wanted):
        raise FieldError("Last-Event-ID", "Send the id of an event from this same URL.")
    sources: list[_Source] = []
    for (name, _), after in zip(wanted, positions, strict=True):
        session = None if name is None else caller.session(name)
        feed: SessionFeed | ChangeFeed
        try:
            if session is None:
                feed = service.scope(caller.identity).changes(after or None)
            else:
                feed = session.events(after or None)
            await stack.enter_async_context(feed)
        except InvalidInputError as error:
            raise FieldError("Last-Event-ID" if last_id else "after", str(error)) from None
        sources.append((session.key.conversation if session else None, feed))
    stack.enter_context(service.streaming())
    return _FeedStream(service, sources)


class _FeedStream(EventStream):
    """A task reads each feed. They take turns, and none reads ahead of the client."""

    def __init__(self, service: Service, sources: Sequence[_Source]) -> None:
        self._service = service
        self._sources = sources
        self._positions = [str(feed.position) for _, feed in sources]
        self._sender, self._items = anyio.create_memory_object_stream[_Item | None]()
        super().__init__(self._frames(), 0)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._sender, self._items:
            async with anyio.create_task_group() as tasks:
                for index in range(len(self._sources)):
                    tasks.start_soon(self._read, index, self._sender)
                tasks.start_soon(self._end_at_shutdown)
                await super().__call__(scope, receive, send)
                tasks.cancel_scope.cancel()

    async def _read(self, index: int, sender: MemoryObjectSendStream[_Item | None]) -> None:
        try:
            async for event in self._sources[index][1]:
                await sender.send((index, event))
        except (ClosedError, StorageError) as error:
            report(error)
        await sender.send(None)  # The client resumes, here or in another process.

    async def _end_at_shutdown(self) -> None:
        await self._service.stopping.wait()
        await self._sender.send(None)

    async def _frames(self) -> AsyncGenerator[bytes]:
        reveal, positions = self._service.reveal, self._positions
        names = [name for name, _ in self._sources]
        # It gives a client an id to resume from, and tells it that nothing from now on is missed.
        starts = {name: at for name, at in zip(names, positions, strict=True) if name is not None}
        yield frame({"positions": starts}, "ready", ",".join(positions))
        while item := await self._items.receive():
            index, event = item
            positions[index] = str(event.position)
            if isinstance(event, Change):
                yield frame(_describe_change(event), "change", ",".join(positions))
            elif "reasoning" in reveal or not isinstance(event, ReasoningEvent):
                name, data = _describe(event, reveal)
                data |= {"conversation": names[index], "position": positions[index]}
                yield frame(data, name, ",".join(positions))


def _describe_change(change: Change) -> dict[str, Any]:
    view = change.session and SessionView.model_validate(change.session, from_attributes=True)
    return {
        "kind": change.kind,
        "conversation": change.conversation,
        "session": view and view.model_dump(mode="json"),
    }


def _describe(event: SessionEvent, reveal: Container[str]) -> tuple[str, dict[str, Any]]:
    if isinstance(event, SessionDeletedEvent):
        return "deleted", {}
    if isinstance(event, TurnStartedEvent):
        view = event.question and MessageView.stored(event.question, reveal)
        return "turn", {
            "turn": event.turn,
            "question": view and view.model_dump(mode="json"),
            "author": event.author,
            "replaces": event.replaces,
        }
    name, data = turns.describe(event, reveal)
    if isinstance(event, TextEvent) and event.author:
        data["author"] = event.author
    return name, data | {"turn": event.position.turn}


def add_routes(router: APIRouter) -> None:
    for path, route in (
        (f"{SESSION}/feed", stream_session),
        ("/api/v1/changes", stream_changes),
        ("/api/v1/feed", stream_feeds),
    ):
        router.get(path, response_class=Response, responses={200: media("text/event-stream")})(
            route
        )
