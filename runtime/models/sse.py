"""Decode server-sent events as the WHATWG HTML standard says, with no I/O."""

from codecs import BOM_UTF8

from runtime.errors import ErrorKind, ModelError

# Type, data and last event id. A named tuple would cost a Python call for every token.
Event = tuple[str, str, str]

_MAX_RETRY_DIGITS = 18


class SseDecoder:
    """Turns bytes, split anywhere, into events. An event that never ends is never given.

    An event of more than `max_bytes` raises `ModelError`.
    """

    __slots__ = (
        "_after_cr",
        "_between_events",
        "_data",
        "_first_line",
        "_id",
        "_line",
        "_max_bytes",
        "_type",
        "retry",
    )

    def __init__(self, max_bytes: int) -> None:
        self.retry: int | None = None  # The server's reconnection time, in milliseconds.
        self._max_bytes = max_bytes
        self._line = bytearray()
        self._data = bytearray()
        self._type = ""
        self._id = ""
        self._first_line = True
        self._after_cr = False
        self._between_events = True

    def feed(self, chunk: bytes) -> list[Event]:
        """Return the events that `chunk` completes."""
        if self._between_events and 13 not in chunk and len(chunk) <= self._max_bytes:
            # Nearly every read is one whole event, with one line of data.
            match chunk.decode("utf-8", "replace").split("\n"):
                case [data, "", ""] if data[:6] == "data: ":
                    self._first_line = False
                    return [("message", data[6:], self._id)]
                case [name, data, "", ""] if name[:7] == "event: " and data[:6] == "data: ":
                    self._first_line = False
                    return [(name[7:] or "message", data[6:], self._id)]
                case lines if simple := _simple_events(lines, self._id):
                    self._first_line = False
                    return simple
        if not chunk:
            return []

        events: list[Event] = []
        for line in self._whole_lines(chunk):
            if line:
                self._take_field(line)
                continue
            if self._data:
                data = self._data[:-1].decode("utf-8", "replace")
                events.append((self._type or "message", data, self._id))
                self._data.clear()
            self._type = ""
        self._check_size(self._line)
        self._between_events = not (
            self._line or self._data or self._type or self._after_cr or self._first_line
        )
        return events

    def _whole_lines(self, chunk: bytes) -> list[bytes]:
        # Unlike that of str, this splitlines knows only CR, LF and CRLF.
        lines = chunk.splitlines()
        if self._after_cr and chunk[0] == 10:
            del lines[0]
        self._after_cr = chunk[-1] == 13
        unfinished = b"" if chunk[-1] in b"\r\n" else lines.pop()
        if lines:
            if self._line:
                lines[0] = bytes(self._line) + lines[0]
                self._line.clear()
            if self._first_line:
                lines[0] = lines[0].removeprefix(BOM_UTF8)
                self._first_line = False
        self._line += unfinished
        return lines

    def _take_field(self, line: bytes) -> None:
        self._check_size(line)
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data += value + b"\n"
        elif name == b"event":
            self._type = value.decode("utf-8", "replace")
        elif name == b"id" and 0 not in value:
            self._id = value.decode("utf-8", "replace")
        elif name == b"retry" and value.isdigit() and len(value) <= _MAX_RETRY_DIGITS:
            self.retry = int(value)

    def _check_size(self, line: bytes | bytearray) -> None:
        if len(self._data) + len(line) > self._max_bytes:
            raise ModelError(
                f"The model server sent an event of more than {self._max_bytes} bytes. "
                "If the reply is meant to be so long, raise Limits.max_reply_bytes.",
                kind=ErrorKind.INCOMPLETE,
                retryable=False,
            )


def _simple_events(lines: list[str], last_id: str) -> list[Event] | None:
    """Return None unless each event is whole, and is one line of data with or without a type."""
    events, at, end = [], 0, len(lines) - 1
    while at < end:
        name = ""
        if lines[at][:7] == "event: ":
            name, at = lines[at][7:], at + 1
        if at + 1 >= end or lines[at][:6] != "data: " or lines[at + 1]:
            return None
        events.append((name or "message", lines[at][6:], last_id))
        at += 2
    return None if lines[end] else events
