"""Recall for a turn, and search for a caller."""

import heapq
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol

import anyio
from anyio.abc import TaskGroup

from runtime.concurrency.cancellation import contain_cancellation
from runtime.memory.composer import Composer
from runtime.memory.recall import Found, Passage, Recall
from runtime.recall.index import Index
from runtime.recall.indexes import Indexes, Reach, scope_of
from runtime.recall.ranking import fuse, with_neighbours
from runtime.storage.base import Storage, Write, WriteOutcome
from runtime.storage.group_commit import GroupCommit
from runtime.values.embeddings import Embeddings, model_id
from runtime.values.keys import SessionKey
from runtime.values.messages import Role
from runtime.values.records import SessionRecord, message_id, to_datetime

logger = logging.getLogger("runtime")


@dataclass(frozen=True, slots=True)
class Hit:
    """A message that matches. Of a long one, `text` is the part that does."""

    conversation: str
    id: str
    turn: int
    role: Role
    text: str
    created_at: datetime
    score: float


@dataclass(frozen=True, slots=True)
class RecallStatistics:
    """`late` and `failed` count the turns that went on without recall.

    `words_only` counts those whose question could not be embedded in time.
    """

    passages: int
    searches: int
    late: int
    failed: int
    words_only: int


class Meaning(Protocol):
    """The indexer, which is started by the first agent that has embeddings."""

    is_on: bool

    def start(self) -> None: ...

    def changed(self, key: SessionKey, embeddings: Embeddings | None = None) -> None: ...

    async def demand(self, key: SessionKey, embeddings: Embeddings) -> None: ...

    async def embed_question(self, key: SessionKey, embeddings: Embeddings, text: str) -> bytes: ...


class Finder:
    def __init__(
        self,
        storage: Storage,
        commits: GroupCommit,
        meaning: Meaning,
        tasks: TaskGroup,
        max_passages: int,
    ) -> None:
        self.meaning = meaning
        self._indexes = Indexes(storage, tasks, max_passages)
        commits.subscribe(self._forget_if_deleted)
        self._searches = self._late = self._failed = self._words_only = 0

    async def recall(
        self, recall: Recall, key: SessionKey, question: str, composer: Composer, last_turn: int
    ) -> None:
        """Give `composer` the best of what its prompt lacks. It never raises."""
        self._searches += 1
        first_shown, texts_shown = composer.shown(last_turn)
        embeddings, meaning, vector = recall.embeddings, self.meaning, None

        async def find(index: Index, sessions: Sequence[SessionRecord]) -> list[Found]:
            own = next((session.id for session in sessions if session.key == key), None)

            def wanted(place: int) -> bool:
                passage = index.passages.get(place)
                if passage is None or passage.text in texts_shown:
                    return False
                return passage.session_id != own or passage.turn < first_shown

            def rank() -> list[Found]:
                scores = {at: s for at, s in index.words.scores(question).items() if wanted(at)}
                by_meaning: set[int] = set()
                if vector is not None and index.vectors is not None:
                    cosines = {
                        at: s for at, s in index.vectors.scores(vector).items() if wanted(at)
                    }
                    scores, by_meaning = fuse(scores, cosines)
                return [
                    Found(index.passages[place], score, is_neighbour, place in by_meaning)
                    for place, score, is_neighbour in with_neighbours(scores)
                    if wanted(place)
                ]

            if embeddings and vector is not None:
                for unseen in await index.load_vectors(model_id(embeddings)):
                    meaning.changed(unseen, embeddings if unseen == key else None)
            return await index.run(rank)

        try:
            with anyio.move_on_after(recall.timeout):
                if embeddings:
                    meaning.start()
                    # While the window holds the whole session, there is nothing to find.
                    if recall.reach == "scope" or first_shown > 1:
                        vector = await self._embed(meaning, embeddings, key, question, recall)
                reach = key if recall.reach == "session" else scope_of(key)
                composer.offer(await self._indexes.run(reach, find), recall.max_chars)
                return
            self._late += 1
        except Exception as error:
            self._failed += 1
            logger.warning("Recall failed in %r: %r", key, error)

    async def _embed(
        self, meaning: Meaning, embeddings: Embeddings, key: SessionKey, text: str, recall: Recall
    ) -> bytes | None:
        try:
            with anyio.move_on_after(recall.timeout / 2), contain_cancellation():
                return await meaning.embed_question(key, embeddings, text)
        except Exception as error:
            logger.warning("Recall goes by words alone in %r: %r", key, error)
        self._words_only += 1
        return None

    async def search(self, reach: Reach, query: str, limit: int) -> list[Hit]:
        self._searches += 1

        def rank(index: Index, sessions: Sequence[SessionRecord]) -> list[Hit]:
            names = {session.id: session.key.conversation for session in sessions}
            best: dict[tuple[int, int, int], tuple[float, int, Passage]] = {}
            for place, score in index.words.scores(query).items():
                passage = index.passages[place]
                scored = score, passage.created_at, passage
                best[passage[:3]] = max(best.get(passage[:3], scored), scored)
            return [
                Hit(
                    names[p.session_id],
                    message_id(*p[:3]),
                    p.turn,
                    p.role,
                    p.text,
                    to_datetime(at),
                    score,
                )
                for score, at, p in heapq.nlargest(limit, best.values())
            ]

        return await self._indexes.run(reach, lambda index, held: index.run(rank, index, held))

    def _forget_if_deleted(self, write: Write[Any], outcome: WriteOutcome) -> None:
        if outcome.session is None:
            self._indexes.forget(write.key)

    def close(self) -> None:
        self._indexes.close()

    def statistics(self) -> RecallStatistics:
        return RecallStatistics(
            self._indexes.passages, self._searches, self._late, self._failed, self._words_only
        )
