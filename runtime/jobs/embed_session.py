"""Embed the passages of a session that have no vector, a page of turns at a time."""

import logging
from collections.abc import Sequence

import anyio

from runtime.agent.caller import ModelCaller
from runtime.agent.embedding import embed
from runtime.errors import ErrorKind, ModelError
from runtime.recall.passages import passages_of
from runtime.sessions.services import Services
from runtime.storage.vector_writes import KeepVectors
from runtime.values.embeddings import Embeddings, VectorChange, VectorMark, digest, model_id
from runtime.values.limits import Priority
from runtime.values.records import SessionRecord, StoredTurn

logger = logging.getLogger("runtime")

PAGE = 100
BATCH = 32
_OF_THE_TEXT = (ErrorKind.CONTENT_FILTER, ErrorKind.CONTEXT_LENGTH)


def state_of(session: SessionRecord) -> int:
    """It changes whenever a session with no open turn gains a passage."""
    return digest(f"{session.last_turn} {session.revision}") or 1


def is_done(session: SessionRecord, mark: VectorMark | None, embeddings: Embeddings) -> bool:
    return mark is not None and (mark.model, mark.state) == (
        model_id(embeddings),
        state_of(session),
    )


async def embed_page(
    services: Services, session: SessionRecord, embeddings: Embeddings, first: int
) -> int | None:
    """Embed on from the stored mark, or from turn `first`. Return where to go on, if anywhere."""
    storage, model = services.storage, model_id(embeddings)
    caller = services.caller_for(session.key, session.id, Priority.LOW)
    mark = (await storage.vector_marks([session.id])).get(session.id)
    afresh = mark is None or mark.model != model
    if afresh and first > 1:
        # Another process's model has the session now. Taking it back would never end.
        return None
    if mark is None or afresh:
        mark, first = VectorMark(model), 1
    first = max(first, mark.next_turn)
    last = min(first + PAGE - 1, session.last_turn)
    turns = await storage.turns(session.id, first, last)
    texts = await anyio.to_thread.run_sync(_texts, session.id, turns)

    is_idle = session.head == last == session.last_turn and not any(t.record.claim for t in turns)
    next_turn = max(min(last + 1, session.head), mark.next_turn)
    reached = VectorMark(model, next_turn, state_of(session) if is_idle else 0)
    digests = list(texts)
    for start in range(0, len(digests) or 1, BATCH):
        batch = digests[start : start + BATCH]
        stored = await storage.vectors(session.id, model, batch) if batch and not afresh else {}
        vectors = await _embed(caller, embeddings, [texts[d] for d in batch if d not in stored])
        change = VectorChange(reached if start + BATCH >= len(digests) else mark, vectors, afresh)
        if not await services.submit(KeepVectors(session.key, session.id, change)).wait():
            return None
        afresh = False
    return last + 1 if last < session.last_turn else None


def _texts(session_id: int, turns: Sequence[StoredTurn]) -> dict[int, str]:
    return {digest(passage.text): passage.text for passage in passages_of(session_id, turns)}


async def _embed(
    caller: ModelCaller, embeddings: Embeddings, texts: Sequence[str]
) -> dict[int, bytes]:
    """A refused batch is halved: it may be too large for the server, or hold one bad text."""
    if not texts:
        return {}
    try:
        return dict(zip(map(digest, texts), await embed(caller, embeddings, texts), strict=True))
    except ModelError as error:
        if len(texts) == 1 and error.kind in _OF_THE_TEXT:
            logger.warning("A passage will be found by its words only: %s", error.kind)
            return {}
        if len(texts) == 1 or error.kind not in (*_OF_THE_TEXT, ErrorKind.BAD_REQUEST):
            raise
    half = len(texts) // 2
    vectors = await _embed(caller, embeddings, texts[:half])
    return vectors | await _embed(caller, embeddings, texts[half:])
