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
from typing import Any, Final, Self

import anyio
from anyio.lowlevel import current_token

from runtime.concurrency.wakeup import Wakeup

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
    """One end of a socket pair, for the length of a `with`.

    Once the other end has closed, its methods raise `OSError`.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._socket = end
        self._unread = bytearray()
        self._has_news = self._has_ended = False
        self._arrival = Wakeup()
        # `anyio.wait_readable` registers the socket anew for each wait, which on asyncio costs more
        # than reading a batch does. So there the socket stays registered.
        loop: Any = current_token().native_token
        self._asyncio_loop = loop if hasattr(loop, "add_reader") else None

    def __enter__(self) -> Self:
        if self._asyncio_loop is not None:
            self._asyncio_loop.add_reader(self._socket.fileno(), self._read)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._asyncio_loop is not None:
            self._asyncio_loop.remove_reader(self._socket.fileno())

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._unread += data
            self._has_news = True
        else:
            self._has_ended = True
            self.__exit__()
        self._arrival.notify()

    async def receive(self) -> list[Message]:
        """Wait for bytes, and return the messages that they complete, which may be none.

        Call it again at once: on asyncio, bytes are read whether or not anybody waits for them.
        """
        while not self._has_news:
            if self._has_ended:
                raise ConnectionResetError("The other process closed the channel.")
            if self._asyncio_loop is not None:
                await self._arrival.wait()
            else:
                await anyio.wait_readable(self._socket)
                self._read()
        self._has_news, unread = False, self._unread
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
