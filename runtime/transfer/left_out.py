"""A count of what an import did not take, by cause."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from enum import StrEnum

# A file chooses the names, so their number and length are bounded.
_MAX_KINDS = 30
_MAX_CHARS = 40


class Why(StrEnum):
    BRANCH = "only the current branch is taken"
    EMPTY = "there is nothing in them"
    NO_BYTES = "their bytes are not in the file, and no URL is fetched"
    BAD_FILE = "only whole images and PDFs within the limits can be attached"
    REPLY_FILE = "only a user's message or a tool's result can have attachments"
    UNUSED = "no imported message refers to these files of the zip"
    KIND = "a session has no such kind of content"
    FIELD = "a session has no such field"


class LeftOut:
    def __init__(self) -> None:
        self.counts: defaultdict[Why, Counter[str]] = defaultdict(Counter)

    def add(self, why: Why, what: object, count: int = 1) -> None:
        if count > 0:
            kinds, kind = self.counts[why], str(what)[:_MAX_CHARS]
            kinds[kind if kind in kinds or len(kinds) < _MAX_KINDS else "others"] += count

    def lines(self) -> Iterator[str]:
        for why in Why:
            if kinds := self.counts.get(why):
                listed = ", ".join(f"{kind} ({count})" for kind, count in kinds.most_common())
                yield f"Left out, since {why}: {listed}."
