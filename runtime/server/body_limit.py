"""How long a request's body may be."""

import re
from dataclasses import dataclass

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.types import Message

from runtime import Limits

# A file is in a data URL, or is the `value` of an AG-UI source. Either match ends inside a string.
_FILE_START = re.compile(rb';base64,|"value": ?"')
# Later files count as ordinary content, which bounds the time that it takes to find them.
_MAX_FILES = 1000


def room_for_files(limits: Limits) -> int:
    """Base64 adds a third. Encoders that escape "/" or break lines add a little more."""
    return limits.max_total_attachment_bytes * 3 // 2


@dataclass(frozen=True, slots=True)
class BodyLimit:
    """A body may have `max_bytes` of anything, and `file_room` more of files in base64.

    The two are kept apart because a long string is quick to parse, and as much other JSON is not.
    """

    max_bytes: int
    file_room: int = 0

    async def apply(self, request: Request) -> Request:
        """Return a request whose body is refused with a 413 once it passes the limit."""
        declared = request.headers.get("content-length", "")
        if declared.isdecimal():
            self._check(int(declared[:20]), self.file_room)
        size = 0

        async def receive() -> Message:
            nonlocal size
            message = await request.receive()
            size += len(message.get("body", b""))
            self._check(size, self.file_room)
            return message

        capped = Request(request.scope, receive)
        if self.file_room:
            body = await capped.body()
            self._check(len(body), self._size_of_files(body) if len(body) > self.max_bytes else 0)
        return capped

    def _size_of_files(self, body: bytes) -> int:
        total = end = 0
        for _ in range(_MAX_FILES):
            found = _FILE_START.search(body, end, total + self.max_bytes)
            if found is None or (end := body.find(b'"', found.end())) < 0:
                break
            total += end - found.start()
        return total

    def _check(self, size: int, room: int) -> None:
        if size <= self.max_bytes + room:
            return
        if self.file_room:
            more = f" and {self.file_room} more for attachments. Shorten it."
        else:
            more = ". Shorten it, or ask the server's operator to allow large attachments."
        raise HTTPException(413, f"The body is longer than {self.max_bytes} bytes{more}")
