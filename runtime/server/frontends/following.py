"""Read a turn from its start, in batches.

A front end acts on what it is sent: it asks its user, or runs a tool. So an encoder must not take
a wait that is over for one that is open. A batch therefore has all that is known already, and what
holds at its end is how the turn stands now.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from typing import Any, Protocol

import anyio
from anyio.lowlevel import checkpoint

from runtime import ClosedError, Event, SessionKey, StorageError, Turn
from runtime.server.frontends.replies import Piece, compact
from runtime.server.route import report
from runtime.server.service import Service
from runtime.server.streaming import frame

# The events that are read before other tasks get to run.
_BURST = 256


class Encoder(Protocol):
    is_done: bool

    def encode(self, batch: Sequence[Event]) -> list[dict[str, Any]]: ...

    def cut(self) -> dict[str, Any]: ...


async def so_far(events: AsyncIterator[Event]) -> list[Event]:
    """Return the events that can be read without waiting."""
    found: list[Event] = []
    while True:
        full = len(found) + _BURST
        # A reader notices a cancellation only where it would wait, and loses nothing by one.
        # If it cannot wait at all, the next read raises that again.
        with anyio.CancelScope() as no_waiting, suppress(StopAsyncIteration, ClosedError):
            no_waiting.cancel()
            while len(found) < full:
                found.append(await anext(events))
        if len(found) < full:
            return compact(found)
        await checkpoint()


async def _batches(service: Service, key: SessionKey, turn: Turn) -> AsyncGenerator[list[Event]]:
    """The first batch may be empty. If none has an `EndEvent`, the client must come back."""
    events = turn.events()
    try:
        yield await so_far(events)
        while True:
            event = await service.next_event(key, turn, events)
            yield [event] if isinstance(event, Piece) else [event, *await so_far(events)]
    except (StopAsyncIteration, ClosedError):
        pass
    except StorageError as error:
        report(error)


async def encoded(
    service: Service, key: SessionKey, turn: Turn, encoder: Encoder
) -> AsyncGenerator[bytes]:
    """Give the turn's frames. The last always says how it stands."""
    async with aclosing(_batches(service, key, turn)) as reading:
        async for batch in reading:
            if chunks := encoder.encode(batch):
                yield b"".join(map(frame, chunks))
            if encoder.is_done:
                return
    yield frame(encoder.cut())
