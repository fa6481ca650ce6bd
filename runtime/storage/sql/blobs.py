"""The statements that keep and read the bytes of attachments."""

from sqlalchemy import Connection, select

from runtime.storage.sql.schema import blobs
from runtime.storage.sql.statement import Statement
from runtime.values.attachments import Blobs

# A blob takes several rows, so that no statement nears a server's limit on the size of a packet.
_PIECE_BYTES = 256 * 1024
_INSERT = Statement.insert(blobs)


def save(connection: Connection, session_id: int, new: Blobs) -> None:
    """The session's row is locked or new, so nobody else can add the same blob meanwhile."""
    for blob_id, data in new.items():
        place = {"session_id": session_id, "id": blob_id}
        if connection.scalar(select(blobs.c.piece).filter_by(**place, piece=0)) is None:
            pieces = (
                {**place, "piece": piece, "data": data[start : start + _PIECE_BYTES]}
                for piece, start in enumerate(range(0, len(data), _PIECE_BYTES))
            )
            _INSERT.run(connection, pieces)


def read(connection: Connection, session_id: int, blob_id: str) -> bytes | None:
    query = select(blobs.c.data).filter_by(session_id=session_id, id=blob_id)
    return b"".join(connection.scalars(query.order_by(blobs.c.piece))) or None
