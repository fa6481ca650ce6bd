"""The JSON values in a file, each with the number of the line on which it begins."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, TextIOWrapper
from typing import Any, NamedTuple

from pydantic import ValidationError

from runtime.errors import SessionRuntimeError

_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # Files that were joined have a byte order mark each.
_DECODER = json.JSONDecoder()
# A value is parsed whole, which takes several times its size in memory.
MAX_VALUE_CHARS = 512 * 1024 * 1024


def describe_line(line: int | str) -> str:
    """A str is a place in a file that has no lines, such as a row of a database."""
    return line if isinstance(line, str) else f"line {line}"


class BadLineError(SessionRuntimeError):
    def __init__(self, line: int | str, cause: str) -> None:
        super().__init__(f"{describe_line(line)}: {cause.rstrip('.')}.")


class Document(NamedTuple):
    line: int
    value: Any


@contextmanager
def errors_at_line(line: int | str, place: str = "") -> Iterator[None]:
    """Report a value that is refused in this block as the fault of `line`."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise BadLineError(line, f"{place}{field}: {cause}" if field else cause) from None
    except RecursionError:
        raise BadLineError(line, f"{place}It is nested too deeply") from None
    except ValueError as error:
        raise BadLineError(line, f"{place}{error}") from None


def read_documents(file: BufferedReader) -> Iterator[Document]:
    """JSON Lines are read one at a time. A file that begins with a longer value is read whole."""
    text = TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="surrogateescape")
    number, started = 0, False
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_VALUE_CHARS + 1), ""), 1):
            _check_size(number, len(line))
            try:
                documents = list(_parse(line.rstrip("\n"), number))
            except BadLineError:
                if started:
                    raise
                line += text.read(MAX_VALUE_CHARS + 1 - len(line))
                _check_size(number, len(line))
                yield from _parse(line, number)
                return
            started = started or bool(documents)
            yield from documents
    except UnicodeDecodeError:
        raise BadLineError(number + 1, "The text is damaged from here on") from None
    finally:
        if not file.closed:
            text.detach()  # The file is the caller's to close.


def _check_size(line: int, chars: int) -> None:
    if chars > MAX_VALUE_CHARS:
        raise BadLineError(
            line,
            f"It is longer than {MAX_VALUE_CHARS} characters. "
            "Give it one conversation a line: jq -c '.[]'",
        )


def _parse(text: str, line: int) -> Iterator[Document]:
    if bad := _UNDECODED.search(text):
        line += text.count("\n", 0, bad.start())
        raise BadLineError(line, "It is not UTF-8. Save the file as UTF-8")
    start = end = 0
    while found := _NOT_BLANK.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        with errors_at_line(line):
            try:
                value, end = _DECODER.raw_decode(text, start)
            except json.JSONDecodeError as error:
                at = line + text.count("\n", start, error.pos)
                cause = f"It is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
                if at != line:
                    cause += f", in the value that begins on line {line}"
                raise BadLineError(at, cause) from None
        yield Document(line, value)
