"""The socket between the host and a worker, and the messages that cross it.

A frame is a size and a pickled list of messages. A message is the number of a call, a kind and a
payload, and holds only built-in types. Models, completions and errors travel as bytes that were
pickled apart, so one that cannot be loaded fails its own call and no other. No number is used
twice, so a late message about a call that has ended can never reach another.
"""

import pickle
import select
import socket
import struct
from collections.abc import Sequence
from typing import Any, Final

import anyio

Message = Sequence[Any]

# From the host.
PART: Final = 0  # A slice of a request that is too long for one message.
START: Final = 1  # The model, the session's id, the reply's limit, and the request's last slice.
CANCEL: Final = 2
PING: Final = 3
# From the worker.
TEXT: Final = 4
REASONING: Final = 5
OUTCOME: Final = 6  # A completion or an error, or None if the worker cannot load the model.
ALIVE: Final = 7  # The worker's CPU time. It is also its first message, and its answer to PING.

_SIZE = struct.Struct("!Q")
# One read is also the most that is handled before other tasks get to run. It is below the size
# from which malloc maps fresh pages for each buffer.
_READ_BYTES = 96 * 1024


class Channel:
    """One end of a socket pair. Once the other end has closed, its methods raise `OSError`."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._socket = end
        self._unread = bytearray()

    async def receive(self) -> list[Message]:
        """Wait for bytes, and return the messages that they complete, which may be none."""
        await anyio.wait_readable(self._socket)
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        if not data:
            raise ConnectionResetError("The other process closed the channel.")
        unread = self._unread
        unread += data
        messages: list[Message] = []
        while len(unread) >= _SIZE.size:
            end = _SIZE.size + _SIZE.unpack_from(unread)[0]
            if len(unread) < end:
                break
            messages += pickle.loads(unread[_SIZE.size : end])
            del unread[:end]
        return messages

    async def send(self, messages: list[Message]) -> None:
        """Send one frame. Only one task may send, and a cancelled send spoils the channel."""
        rest = _frame(messages)
        while rest := self._send_some(rest):
            await anyio.wait_writable(self._socket)

    def send_blocking(self, messages: list[Message]) -> None:
        """Send one frame, and hold up this thread for as long as the other end does not read."""
        rest = _frame(messages)
        while rest := self._send_some(rest):
            room = select.poll()
            room.register(self._socket, select.POLLOUT)
            room.poll()

    def _send_some(self, data: memoryview) -> memoryview:
        try:
            return data[self._socket.send(data) :]
        except BlockingIOError:
            return data


def _frame(messages: list[Message]) -> memoryview:
    body = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
    return memoryview(_SIZE.pack(len(body)) + body)
