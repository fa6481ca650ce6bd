"""Separate the reasoning that some servers put at the start of a reply, between <think> tags."""

_OPEN, _CLOSE = "<think>", "</think>"
# A reply that begins with more white space than this has no tag, so little is ever held back.
_MAX_HELD = 64


class ThinkTags:
    """Splits text that comes in pieces. A tag anywhere but at the start is only text."""

    __slots__ = ("_held", "_is_inside", "_skips_space", "is_past")

    def __init__(self) -> None:
        # Whether all that follows is text, which then need not pass through here.
        self.is_past = False
        self._is_inside = False
        self._skips_space = False  # After either tag.
        self._held = ""  # What may be the start of a tag.

    def split(self, piece: str) -> tuple[str, str]:
        """Return the reasoning and the text that `piece` makes certain."""
        if self.is_past:
            return "", piece
        rest, self._held = self._held + piece, ""
        if self._skips_space:
            if not (rest := rest.lstrip()):
                return "", ""
            self._skips_space = False
        elif not self._is_inside:
            start = rest.lstrip()
            if start.startswith(_OPEN):
                self._is_inside = self._skips_space = True
                return self.split(start.removeprefix(_OPEN))
            if _OPEN.startswith(start) and len(rest) <= _MAX_HELD:
                self._held = rest
                return "", ""
        if not self._is_inside:
            self.is_past = True
            return "", rest
        thought, tag, after = rest.partition(_CLOSE)
        if tag:
            self._is_inside, self._skips_space = False, True
            return thought, self.split(after)[1]
        if (at := rest.rfind("<")) >= 0 and _CLOSE.startswith(rest[at:]):
            rest, self._held = rest[:at], rest[at:]
        return rest, ""

    def release(self) -> tuple[str, str]:
        """Return what was held back, as reasoning or as text, since no more will come."""
        held, self._held = self._held, ""
        if self._is_inside:
            return held, ""
        self.is_past |= bool(held)
        return "", held
