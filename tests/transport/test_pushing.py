"""`fast` parses a stream in the loop's callback. A sink must not be able to tell."""

import threading
from contextvars import ContextVar

import anyio
import pytest

from runtime.errors import ErrorKind, ModelError
from runtime.transport.fast import FastConnections
from tests.models.peers import DONE, Collector, RawServer, ask, chunk, delta, head

pytestmark = pytest.mark.anyio
ENDING = chunk(delta("stop") + DONE) + chunk(b"")


class Stepper(Collector):
    """A sink, and a server's script that sends each piece only when the sink has the last."""

    def __init__(self, on_piece=lambda piece: None, ending=ENDING):
        super().__init__()
        self.text, self._on_piece, self._ending = self._take, on_piece, ending
        self._taken = threading.Semaphore(0)

    def _take(self, piece):
        self.pieces.append(piece)
        self._taken.release()
        self._on_piece(piece)

    def script(self, peer):
        peer.sendall(head())
        for piece in "abc":
            peer.sendall(chunk(delta(content=piece)))
            self._taken.acquire(timeout=10)
        peer.sendall(self._ending)
        return peer if self._ending else None


async def test_a_sink_has_its_callers_context_on_a_connection_that_another_made(transport):
    caller, seen = ContextVar("caller"), []
    sink = Stepper(lambda piece: seen.append((caller.get(), anyio.current_time() > 0)))

    with RawServer(sink.script) as server:
        async with transport() as connections:
            for name in ("first", "second"):
                caller.set(name)
                await ask(connections, server.model, sink)
    assert [number for number, *_ in server.requests] == [1, 1]
    assert seen == [("first", True)] * 3 + [("second", True)] * 3


async def test_what_a_sink_raises_ends_the_call_unchanged(transport):
    fault = LookupError("full")

    def refuse(piece):
        if piece == "c":
            raise fault

    sink = Stepper(refuse, chunk(delta(content="d")) + ENDING)
    with RawServer(sink.script) as server:
        async with transport() as connections:
            with pytest.raises(LookupError) as caught:
                await ask(connections, server.model, sink)
    assert caught.value is fault
    assert sink.pieces == ["a", "b", "c"]


async def test_a_cancelled_call_gives_no_more_text(transport):
    scope = anyio.CancelScope()
    sink = Stepper(lambda piece: piece == "c" and scope.cancel(), chunk(delta(content="d")))
    with RawServer(sink.script) as server:
        async with transport() as connections:
            with scope:
                await ask(connections, server.model, sink)
    assert scope.cancelled_caught
    # The plain client reads in a task, and a read that has already ended cannot be cancelled.
    assert "".join(sink.pieces) in (["abc"] if transport is FastConnections else ["abc", "abcd"])


async def test_a_stream_that_is_cut_is_incomplete(transport):
    sink = Stepper(ending=b"")
    with RawServer(sink.script) as server:
        async with transport() as connections:
            with pytest.raises(ModelError, match="broke") as caught:
                await ask(connections, server.model, sink)
    assert caught.value.kind is ErrorKind.INCOMPLETE
    assert sink.pieces == ["a", "b", "c"]
