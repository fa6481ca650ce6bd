"""The writes that change a session and run no turn."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from runtime.errors import ConflictError, NotFoundError
from runtime.storage.base import MAX_COMMIT_BYTES, Lane, Write, blobs_size, message_size, text_size
from runtime.storage.ledger import Ledger
from runtime.values.attachments import Blobs, blobs_of
from runtime.values.messages import (
    Role,
    TurnStatus,
    fingerprint,
    is_placeholder,
    signed_fingerprint,
)
from runtime.values.records import NewMessage, TurnRecord


@dataclass(frozen=True, slots=True)
class Append(Write[int | None]):
    """Store messages that no model of ours wrote. Each user message begins a turn.

    The turn of the first message keeps `request_id`. If a turn has that already, nothing is stored
    and its number is returned.
    """

    messages: Sequence[NewMessage]
    at: int
    request_id: str | None = None
    # Format 1 would not know a question by a fingerprint that includes its author.
    signs: bool = field(default=False, kw_only=True)
    # Added up once, by the thread that builds the write.
    _bytes: int = field(init=False, repr=False)
    blobs: Blobs = field(init=False, repr=False)

    def __post_init__(self) -> None:
        sizes = (message_size(each.content) + text_size(each.metadata) for each in self.messages)
        blobs = blobs_of(file for each in self.messages for file in each.attachments)
        object.__setattr__(self, "_bytes", sum(sizes) + blobs_size(blobs))
        object.__setattr__(self, "blobs", blobs)

    @property
    def wanted(self) -> str | None:
        return self.request_id

    @property
    def stored_bytes(self) -> int:
        return self._bytes

    @property
    def lane(self) -> Lane:
        return Lane.BULK if self.stored_bytes > MAX_COMMIT_BYTES else Lane.ORDINARY

    def apply(self, ledger: Ledger) -> int | None:
        if earlier := ledger.requested(self.request_id):
            return earlier.number
        if turn := self._turn_to_continue(ledger):
            ledger.revise()
        number = ledger.ensure_session(self.at).last_turn
        hash_of = signed_fingerprint if self.signs else fingerprint
        asks = (at for at, each in enumerate(self.messages) if each.content.role is Role.USER)
        last_question = max(asks, default=None)
        for index, (content, created_at, metadata, _) in enumerate(self.messages):
            if turn is None or content.role is Role.USER:
                number += 1
                asked = hash_of(content) if index == last_question else None
                turn = TurnRecord(number, TurnStatus.COMPLETED, fingerprint=asked)
            elif turn.fingerprint and not is_placeholder(content):
                turn = turn._replace(fingerprint=None)
            if index == 0 and self.request_id is not None:
                turn = turn._replace(request_id=self.request_id)
            turn = ledger.add(
                turn, content, self.at if created_at is None else created_at, metadata
            )
        ledger.attach(self.blobs)
        ledger.advance(self.at)
        return None

    def _turn_to_continue(self, ledger: Ledger) -> TurnRecord | None:
        """An answer joins a question that was appended before, unless both have a request's id."""
        turn, role = ledger.last_turn(), self.messages[0].content.role
        if turn is None or turn.attempt or role is Role.USER:
            return None
        if self.request_id is None or turn.request_id is None:
            return turn
        if role is Role.TOOL:
            raise ConflictError(
                "A tool's result must join the turn of its call, which has a request_id already. "
                "Append the call and its results together."
            )
        return None


@dataclass(frozen=True, slots=True)
class Rename(Write[None]):
    title: str

    def apply(self, ledger: Ledger) -> None:
        if ledger.session is None:
            raise NotFoundError("There is no such session. Send a message before naming it.")
        ledger.session = ledger.session._replace(title=self.title)


@dataclass(frozen=True, slots=True)
class Delete(Write[bool]):
    """With `idle_before`, spare a session that has been active since then."""

    idle_before: int | None = None

    @property
    def lane(self) -> Lane:
        return Lane.DELETION

    def apply(self, ledger: Ledger) -> bool:
        if ledger.session is None:
            return False
        if self.idle_before is not None and (
            ledger.session.updated_at >= self.idle_before or ledger.open_turns()
        ):
            return False
        ledger.drop()
        return True

    def apply_to_damaged(self, ledger: Ledger) -> bool:
        assert ledger.damaged is not None
        if self.idle_before is not None and ledger.damaged.updated_at >= self.idle_before:
            return False
        ledger.drop()
        return True
