"""Recall for a turn, and search for a caller."""

import heapq
import logging
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Protocol

import anyio
from anyio.abc import TaskGroup

from runtime.concurrency.cancellation import contain_cancellation
from runtime.memory.composer import Composer
from runtime.memory.recall import Found, Passage, Recall
from runtime.recall.index import Index
from runtime.recall.index_cache import IndexCache, scope_of
from runtime.recall.listing import Reach
from runtime.recall.ranking import MAX_HITS, fuse, shortlist, with_neighbours
from runtime.recall.words import matches_in
from runtime.storage.base import Write, WriteOutcome
from runtime.storage.fair_reads import ReadLane
from runtime.storage.group_commit import GroupCommit
from runtime.values.embeddings import Embeddings, model_id
from runtime.values.keys import SessionKey
from runtime.values.messages import Role
from runtime.values.records import message_id, to_datetime

logger = logging.getLogger("runtime")


@dataclass(frozen=True, slots=True)
class Hit:
    """A stored message that matches a query, as returned by `Scope.search`."""

    conversation: str
    """The name of the session that holds the message."""
    id: str
    """The message's id, as in `Session.history`."""
    turn: int
    """The number of the message's turn."""
    role: Role
    """Whether the user or the assistant said it."""
    text: str
    """The message's text or, if it is longer than 800 characters, the part that matches best."""
    created_at: datetime
    """When the message was stored."""
    score: float
    """Its BM25 score, raised for a phrase. Higher is better, within one search."""
    author: str | None = None
    """Who wrote the message, if it was given an `author`."""
    matches: tuple[str, ...] = ()
    """The words of `text` that match, as they are written there, if the search asked for them."""


@dataclass(frozen=True, slots=True)
class RecallStatistics:
    """A snapshot of this process's recall and search. Counts are since the runtime opened."""

    passages: int
    """The passages that are indexed in memory now."""
    searches: int
    """The searches, both for recall and by `Scope.search`."""
    late: int
    """The turns that went on without recall because it ran out of time."""
    failed: int
    """The turns that went on without recall because it failed."""
    words_only: int
    """The turns that recalled by words alone, because their question was not embedded in time."""


class EmbeddingIndexer(Protocol):
    """What recall needs from `jobs/indexer.py`, which is in a higher layer."""

    def start(self) -> None:
        """Begin to embed stored messages, now that an agent has embeddings."""

    def request(self, key: SessionKey, embeddings: Embeddings | None = None) -> None:
        """Embed the session's new passages in the background."""

    async def embed_question(self, key: SessionKey, embeddings: Embeddings, text: str) -> bytes:
        """Return the question's vector."""


class Finder:
    """One runtime's searches, over the indexes that it keeps in memory."""

    def __init__(
        self,
        reads: ReadLane,
        commits: GroupCommit,
        indexer: EmbeddingIndexer,
        tasks: TaskGroup,
        max_passages: int,
    ) -> None:
        self._indexer = indexer
        self._indexes = IndexCache(reads, tasks, max_passages)
        commits.subscribe(self._note_commit)
        self._searches = self._late = self._failed = self._words_only = 0

    async def recall(
        self, recall: Recall, key: SessionKey, question: str, composer: Composer, last_turn: int
    ) -> None:
        """Offer `composer` the best passages that its prompt lacks. A failure is only logged."""
        self._searches += 1
        first_shown, texts_shown = composer.shown(last_turn)
        embeddings, vector = recall.embeddings, None

        async def find(index: Index) -> tuple[list[Found], set[int]]:
            def wanted(rowid: int) -> bool:
                passage = index.passages.get(rowid)
                if passage is None or passage.text in texts_shown:
                    return False
                return passage.turn < first_shown or index.keys[passage.session_id] != key

            def only_wanted(scores: dict[int, float]) -> dict[int, float]:
                return {rowid: score for rowid, score in scores.items() if wanted(rowid)}

            def rank() -> list[Found]:
                scores = only_wanted(index.words.scores(question, MAX_HITS))
                by_meaning: set[int] = set()
                if vector is not None and index.vectors is not None:
                    cosines = only_wanted(index.vectors.scores(vector))
                    scores, by_meaning = fuse(scores, cosines)
                return [
                    Found(index.passages[rowid], score, is_neighbour, rowid in by_meaning)
                    for rowid, score, is_neighbour in with_neighbours(scores)
                    if wanted(rowid)
                ]

            if embeddings and vector is not None:
                for not_embedded in await index.load_vectors(model_id(embeddings)):
                    self._indexer.request(not_embedded, embeddings if not_embedded == key else None)
            found = await index.run(rank)
            if recall.reach == "scope":
                found = shortlist(found, recall.max_chars)
            return found, {each.passage.session_id for each in found}

        try:
            with anyio.move_on_after(recall.timeout):
                if embeddings:
                    self._indexer.start()
                    # While the window holds the whole session, there is nothing to find.
                    if recall.reach == "scope" or first_shown > 1:
                        vector = await self._embed_question(embeddings, key, question, recall)
                reach = key if recall.reach == "session" else scope_of(key)
                composer.offer(await self._indexes.run(reach, find), recall.max_chars)
                return
            self._late += 1
        except Exception as error:
            self._failed += 1
            logger.warning("Recall failed in %r: %r", key, error)

    async def _embed_question(
        self, embeddings: Embeddings, key: SessionKey, text: str, recall: Recall
    ) -> bytes | None:
        try:
            with anyio.move_on_after(recall.timeout / 2), contain_cancellation():
                return await self._indexer.embed_question(key, embeddings, text)
        except Exception as error:
            logger.warning("Recall goes by words alone in %r: %r", key, error)
        self._words_only += 1
        return None

    async def search(self, reach: Reach, query: str, limit: int, matches: bool) -> list[Hit]:
        """Search by words, and return each matching message once, with its best passage."""
        self._searches += 1

        def rank(index: Index) -> tuple[list[Hit], set[int]]:
            best: dict[tuple[int, int, int], tuple[float, int, Passage]] = {}
            for rowid, score in index.words.scores(query, limit).items():
                passage = index.passages[rowid]
                scored = score, passage.created_at, passage
                best[passage[:3]] = max(best.get(passage[:3], scored), scored)
            top = heapq.nlargest(limit, best.values())
            hits = [
                Hit(
                    index.keys[p.session_id].conversation,
                    message_id(*p[:3]),
                    p.turn,
                    p.role,
                    p.text,
                    to_datetime(at),
                    score,
                    p.author,
                )
                for score, at, p in top
            ]
            if matches:
                found = matches_in([hit.text for hit in hits], query)
                hits = [replace(hit, matches=each) for hit, each in zip(hits, found, strict=True)]
            return hits, {p.session_id for _, _, p in top}

        return await self._indexes.run(reach, lambda index: index.run(rank, index))

    def _note_commit(self, write: Write[Any], outcome: WriteOutcome) -> None:
        if outcome.session is None:
            self._indexes.forget(write.key)
        else:
            self._indexes.note_write(write.key)

    def close(self) -> None:
        self._indexes.close()

    def statistics(self) -> RecallStatistics:
        return RecallStatistics(
            self._indexes.passages, self._searches, self._late, self._failed, self._words_only
        )
