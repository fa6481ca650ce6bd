"""The statements that keep and read vectors."""

from collections.abc import Sequence

from sqlalchemy import Connection, select

from runtime.storage.sql.schema import vector_marks, vectors
from runtime.values.embeddings import VectorChange, VectorMark


def save(connection: Connection, session_id: int, change: VectorChange) -> None:
    replaced = vectors.delete().where(vectors.c.session_id == session_id)
    model = change.mark.model
    if change.afresh:
        connection.execute(replaced)
    if change.vectors:
        connection.execute(
            replaced.where(vectors.c.model == model, vectors.c.digest.in_(list(change.vectors)))
        )
        rows = [
            {"session_id": session_id, "model": model, "digest": digest, "vector": vector}
            for digest, vector in change.vectors.items()
        ]
        connection.execute(vectors.insert(), rows)
    connection.execute(vector_marks.delete().where(vector_marks.c.session_id == session_id))
    connection.execute(vector_marks.insert(), {"session_id": session_id, **change.mark._asdict()})


def read(
    connection: Connection, session_id: int, model: int, digests: Sequence[int]
) -> dict[int, bytes]:
    query = select(vectors.c.digest, vectors.c.vector).where(
        vectors.c.session_id == session_id, vectors.c.model == model, vectors.c.digest.in_(digests)
    )
    return {row.digest: row.vector for row in connection.execute(query)}


def marks(connection: Connection, session_ids: Sequence[int]) -> dict[int, VectorMark]:
    query = select(vector_marks).where(vector_marks.c.session_id.in_(session_ids))
    return {row[0]: VectorMark(*row[1:]) for row in connection.execute(query)}
