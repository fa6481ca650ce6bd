"""What the handles that callers hold can reach."""

from typing import NamedTuple, Protocol

from runtime.recall.finder import Finder
from runtime.sessions.decisions import Decisions
from runtime.sessions.follower import Followers
from runtime.sessions.registry import SessionRegistry
from runtime.sessions.retries import HeldRetries
from runtime.sessions.services import Services
from runtime.sessions.watcher import Watcher
from runtime.values.embeddings import Embeddings
from runtime.values.keys import SessionKey
from runtime.values.records import SessionRecord


class SummaryJob(Protocol):
    async def demand(self, session: SessionRecord) -> None:
        """Summarize the session now, and return when that is done."""

    async def whole(self, session: SessionRecord) -> str | None:
        """Return a summary of all its turns that have ended."""


class IndexingJob(Protocol):
    async def demand(self, key: SessionKey, embeddings: Embeddings) -> None:
        """Embed the session now, and return when that is done."""


class Parts(NamedTuple):
    services: Services
    registry: SessionRegistry
    retries: HeldRetries
    decisions: Decisions
    finder: Finder
    summarizer: SummaryJob
    indexer: IndexingJob
    followers: Followers
    watcher: Watcher
