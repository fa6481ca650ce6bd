"""Read fast streams in batches, since waking up costs more CPU than parsing several chunks.

Raising a socket's low-water mark (SO_RCVLOWAT) makes the kernel hold its bytes back from the event
loop. A timer lowers all the marks again, 25 times a second.
"""

import asyncio
import platform
import re
import socket
import sys
import time

_PACE = 0.04  # 25 updates a second still look smooth.
# The kernel reports this many waiting bytes, or a closed connection, without waiting for the timer.
_ENOUGH_BYTES = 16 * 1024

# Only from Linux 4.18 does lowering the mark report the bytes that were already waiting.
_KERNEL = [int(part) for part in re.findall(r"\d+", platform.release())[:2]]
CAN_PACE = sys.platform == "linux" and _KERNEL >= [4, 18]


class Pacer:
    """Hides sockets' bytes from the loop until the next tick, by their low-water mark.

    All streams wake on one tick, so their turns share commits too.
    """

    def __init__(self) -> None:
        self._held: set[asyncio.Transport] = set()
        self._is_ticking = False

    def hold(self, wire: asyncio.Transport) -> None:
        if wire not in self._held:
            self._held.add(wire)
            _set_mark(wire, _ENOUGH_BYTES)
        if not self._is_ticking:
            self._is_ticking = True
            asyncio.get_running_loop().call_later(_PACE - time.monotonic() % _PACE, self._tick)

    def release(self, wire: asyncio.Transport) -> None:
        if wire in self._held:
            self._held.remove(wire)
            _set_mark(wire, 1)

    def _tick(self) -> None:
        self._is_ticking = False
        while self._held:
            _set_mark(self._held.pop(), 1)


def _set_mark(wire: asyncio.Transport, size: int) -> None:
    if not wire.is_closing():  # Its descriptor may by now be another socket's.
        wire.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
