"""Embed the passages of a session that have no vector, a page of turns at a time.

Vectors are stored by the digest of their text, so a text that is repeated is embedded once. The
session's `VectorMark` records the model, the turn at which to go on, and, once nothing is left, the
session's digest. It moves only with a page's last batch, so work that is cut short is resumed.
"""

import logging
from collections.abc import Sequence

import anyio

from runtime.agent.caller import ModelCaller
from runtime.agent.embedding import embed
from runtime.errors import ErrorKind, ModelError
from runtime.recall.passages import passages_of
from runtime.sessions.services import Services
from runtime.storage.live_turns import read_live
from runtime.storage.memory_writes import KeepVectors
from runtime.values.charges import Purpose
from runtime.values.embeddings import Embeddings, VectorChange, VectorMark, digest, model_id
from runtime.values.limits import Priority
from runtime.values.records import SessionRecord, StoredTurn

logger = logging.getLogger("runtime")

_TURNS_PER_PAGE = 100
_TEXTS_PER_CALL = 32
_CAUSED_BY_THE_TEXT = (ErrorKind.CONTENT_FILTER, ErrorKind.CONTEXT_LENGTH)


def session_digest(session: SessionRecord) -> int:
    """Return a number, never 0, that changes whenever an idle session gains a passage."""
    return digest(f"{session.last_turn} {session.revision}") or 1


def is_embedded(session: SessionRecord, mark: VectorMark | None, embeddings: Embeddings) -> bool:
    return mark is not None and (mark.model, mark.state) == (
        model_id(embeddings),
        session_digest(session),
    )


async def embed_page(
    services: Services, session: SessionRecord, embeddings: Embeddings, first: int
) -> int | None:
    """Embed one page, from turn `first` or from the stored mark if that is later.

    Return the first turn of the next page, or None if this job has nothing more to do. If the
    tenant's limits would hold a call back, stop and return the first turn of this page.
    """
    storage, model = services.reader(session.key), model_id(embeddings)
    caller = services.caller_for(session.key, session, Priority.LOW, Purpose.EMBEDDING)
    mark = (await storage.vector_marks([session.id])).get(session.id)
    is_new_model = mark is None or mark.model != model
    if is_new_model and first > 1:
        # Another process has begun again with its own model. If we did too, neither would finish.
        return None
    if mark is None or is_new_model:
        mark, first = VectorMark(model), 1
    first = max(first, mark.next_turn)
    first = session.replaced.by(first) or first
    last = min(first + _TURNS_PER_PAGE - 1, session.last_turn)
    turns = await read_live(storage, session.id, session.replaced, first, last)
    texts = await anyio.to_thread.run_sync(_texts, session.id, turns)

    is_idle = session.head == last == session.last_turn and not any(
        t.record.status.is_open for t in turns
    )
    next_turn = max(min(last + 1, session.head), mark.next_turn)
    reached = VectorMark(model, next_turn, session_digest(session) if is_idle else 0)
    digests = list(texts)
    for start in range(0, len(digests) or 1, _TEXTS_PER_CALL):
        batch = digests[start : start + _TEXTS_PER_CALL]
        stored = (
            await storage.vectors(session.id, model, batch) if batch and not is_new_model else {}
        )
        missing = [texts[d] for d in batch if d not in stored]
        if missing and services.pool.slots.is_tenant_limited(session.key.tenant):
            return first
        vectors = await _embed(caller, embeddings, missing)
        change = VectorChange(
            reached if start + _TEXTS_PER_CALL >= len(digests) else mark, vectors, is_new_model
        )
        if not await services.submit(KeepVectors(session.key, session.id, change)).wait():
            return None
        is_new_model = False
    return last + 1 if last < session.last_turn else None


def _texts(session_id: int, turns: Sequence[StoredTurn]) -> dict[int, str]:
    return {digest(passage.text): passage.text for passage in passages_of(session_id, turns)}


async def _embed(
    caller: ModelCaller, embeddings: Embeddings, texts: Sequence[str]
) -> dict[int, bytes]:
    """Halve a batch that is refused: it may be too large for the server, or hold one bad text."""
    if not texts:
        return {}
    try:
        return dict(zip(map(digest, texts), await embed(caller, embeddings, texts), strict=True))
    except ModelError as error:
        if len(texts) == 1 and error.kind in _CAUSED_BY_THE_TEXT:
            logger.warning("A passage will be found by its words only: %s", error.kind)
            return {}
        if len(texts) == 1 or error.kind not in (*_CAUSED_BY_THE_TEXT, ErrorKind.BAD_REQUEST):
            raise
    half = len(texts) // 2
    vectors = await _embed(caller, embeddings, texts[:half])
    return vectors | await _embed(caller, embeddings, texts[half:])
