"""How a commit is made known to the processes whose feeds watch its session.

A process *watches* a path: that of a session, or the prefix of a scope. A commit leaves *news* for
each process that watches its session or its scope, in the same transaction. The process takes its
news, which removes it. So a process makes one read however much it watches, and nothing is kept.
"""

from enum import StrEnum
from typing import NamedTuple

from runtime.storage.encoding import path_range
from runtime.storage.ledger import Ledger
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord

# No session has this path. A process watches it with the others, to find out when all are dropped.
PRESENCE = ""
# The most news that one call takes.
NEWS_PER_READ = 2000


class NewsKind(StrEnum):
    DELETED = "deleted"
    CREATED = "created"
    RENAMED = "renamed"
    UPDATED = "updated"
    # A turn has more rows, and a list of sessions looks the same.
    STEP = "step"


class News(NamedTuple):
    key: SessionKey
    kind: NewsKind


def scope_path(key: SessionKey) -> str:
    return path_range((key.tenant, key.user, key.source))[0]


def differences(before: SessionRecord | None, after: SessionRecord | None) -> list[NewsKind]:
    """What happened under one key, as far as two of its rows show."""
    if before is None or after is None or before.id != after.id:
        return [NewsKind.DELETED] * bool(before) + [NewsKind.CREATED] * bool(after)
    kinds = [NewsKind.RENAMED] if before.title != after.title else []
    return [*kinds, NewsKind.UPDATED] if _activity(before) != _activity(after) else kinds


def _activity(session: SessionRecord) -> tuple[int, ...]:
    return session.updated_at, session.last_turn, session.head, session.revision


def news_of(ledger: Ledger) -> list[NewsKind]:
    kinds = differences(ledger.dropped or ledger.loaded, ledger.session)
    if kinds or not ledger.changed:
        return kinds
    # A writer whose clock is behind can end a turn and leave the session's row as it was.
    statuses = {number: turn.status for number, turn in ledger.loaded_turns.items()}
    is_step = all(ledger.turns[each].status is statuses.get(each) for each in ledger.changed)
    return [NewsKind.STEP if is_step else NewsKind.UPDATED]
