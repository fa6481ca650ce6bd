"""The bytes of a session's attachments, as the lines that follow its turns in an export."""

import base64
from collections.abc import Iterable, Iterator
from typing import Literal, Self

from runtime.storage.base import Storage, damaged
from runtime.transfer.lines import ExportModel
from runtime.transfer.snapshots import Snapshot
from runtime.values.attachments import Attachment, Blobs, content_id
from runtime.values.messages import AttachmentRef, Role
from runtime.values.records import MessageRecord, StoredTurn


class AttachmentLine(ExportModel):
    type: Literal["attachment"]
    id: str
    base64: str

    @classmethod
    def of(cls, blob_id: str, data: bytes) -> Self:
        return cls(type="attachment", id=blob_id, base64=base64.b64encode(data).decode())

    def to_bytes(self) -> bytes:
        data = base64.b64decode(self.base64, validate=True)
        if content_id(data) != self.id:
            raise ValueError("The attachment is damaged: its bytes do not match its id")
        return data


def attachments_in(turns: Iterable[StoredTurn]) -> Iterator[AttachmentRef]:
    for turn in turns:
        for row in turn.rows:
            if isinstance(row, MessageRecord):
                yield from row.content.attachments


async def read_blobs(storage: Storage, snapshot: Snapshot) -> Blobs | None:
    """Return None if the session is deleted meanwhile."""
    session, blobs = snapshot.session, {}
    for blob_id in dict.fromkeys(ref.id for ref in attachments_in(snapshot.turns)):
        if (data := await storage.blob(session.id, blob_id)) is None:
            if (now := await storage.session(session.key)) and now.id == session.id:
                raise damaged(session.key, f"its attachment {blob_id} is missing")
            return None
        blobs[blob_id] = data
    return blobs


def check_attachments_of(turn: StoredTurn, blobs: Blobs) -> None:
    """A file's word is not taken for a type or a size, since prompts and routes rely on them."""
    place = f"Turn {turn.record.number}"
    try:
        refs = list(attachments_in([turn]))
    except KeyError as field:
        raise ValueError(f"{place} has an attachment with no {field}") from None
    speakers = (Role.USER, Role.TOOL)
    if any(row.content.attachments and row.content.role not in speakers for row in turn.messages):
        raise ValueError(f"{place} has an attachment on a message that is no user's or tool's")
    for ref in refs:
        if not isinstance(ref.id, str) or ref.id not in blobs:
            raise ValueError(f"{place} has the attachment {ref.id!r:.40}, whose line is missing")
        real = Attachment(blobs[ref.id], ref.media_type, name=ref.name).ref
        # The estimate may be another release's.
        is_estimate = type(ref.tokens) is int and ref.tokens >= 0
        if (ref.media_type, ref.size) != (real.media_type, real.size) or not is_estimate:
            raise ValueError(f"{place} gives the attachment {ref.id} a wrong type, size or tokens")
