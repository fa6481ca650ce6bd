"""Questions that carry a marker, and replies that tell which markers the model saw.

A marker is `#mk`, the session's token and a place: 2n for turn n's question, 2n + 1 for its reply.
A tool's result has the place 0, and so tells only whose it is.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

PREFIX = "#mk"
TOOL_PLACE = 0
_MARKER = re.compile(rf"{PREFIX}([0-9a-f]{{10}})\.([0-9]{{1,9}}):")
_REPORT = re.compile(
    rf"{_MARKER.pattern}at=([0-9]+);saw=([0-9]+-[0-9]+(?:,[0-9]+-[0-9]+)*);others=([0-9]+)"
)
_FILLER = " Tell me more about the sea."


class Marker(NamedTuple):
    token: str
    place: int

    def __str__(self) -> str:
        return f"{PREFIX}{self.token}.{self.place}:"


class PromptReport(NamedTuple):
    """What the scripted model saw in a prompt, which it writes at the start of its reply.

    `at` is when the prompt arrived, `places` are those of the session's own markers, and `others`
    counts the markers of other sessions.
    """

    marker: Marker
    at: float
    places: list[int]
    others: int


def find_markers(text: str) -> list[Marker]:
    return [Marker(token, int(place)) for token, place in _MARKER.findall(text)]


def question(marker: Marker, chars: int) -> str:
    head = str(marker)
    return (head + _FILLER * (chars // len(_FILLER) + 1))[: max(chars, len(head))].rstrip()


def words(token: str, chunks: int) -> list[str]:
    """The chunks after a reply's first. Each shows its session and its position."""
    return [f" {token[:2]}{number}" for number in range(1, chunks)]


def write_report(seen: list[Marker], now: float) -> str:
    """`seen` is a prompt's markers in order. Only those of tools follow the question's."""
    token, place = next(marker for marker in reversed(seen) if marker.place != TOOL_PLACE)
    own = [marker.place for marker in seen if marker.token == token]
    places = (each for each in own if each != TOOL_PLACE)
    spans = ",".join(f"{first}-{last}" for first, last in _spans(places))
    others = len(seen) - len(own)
    return f"{Marker(token, place + 1)}at={now * 1e6:.0f};saw={spans};others={others}"


def read_report(reply: str) -> PromptReport | None:
    if (found := _REPORT.match(reply)) is None:
        return None
    token, place, at, spans, others = found.groups()
    ends = (map(int, span.split("-")) for span in spans.split(","))
    places = [each for first, last in ends for each in range(first, last + 1)]
    return PromptReport(Marker(token, int(place)), int(at) / 1e6, places, int(others))


def _spans(numbers: Iterable[int]) -> list[list[int]]:
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return spans
