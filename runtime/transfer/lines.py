"""The lines of an export, and the records that they stand for. A default is not written."""

import json
import re
import sys
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    Strict,
    field_validator,
    model_validator,
)

from runtime.errors import ErrorKind
from runtime.memory.effects import MAX_CALLS, Effect, Effects
from runtime.validation import encode_json, encode_metadata, mend_surrogates
from runtime.values.keys import SessionKey, check_part
from runtime.values.messages import (
    PromptMessage,
    Role,
    ToolCall,
    TurnStatus,
    Usage,
    part_from_json,
    part_to_json,
)
from runtime.values.records import (
    Failure,
    Fit,
    Marks,
    MessageRecord,
    NoteRecord,
    SessionRecord,
    StoredTurn,
    Summary,
    TurnRecord,
    to_datetime,
    to_stamp,
)
from runtime.values.reminders import MAX_DATA_BYTES, MAX_REMINDERS, ReminderRecord
from runtime.values.replaced import Replaced

FORMAT = "session-runtime"
VERSION = 2
HEADER = {"type": "header", "format": FORMAT, "version": VERSION}

# JSON allows these unescaped, but they can control a terminal, split a line, or fail to encode.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def to_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_iso)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _iso(moment: date) -> str:
    if not isinstance(moment, datetime):
        return moment.isoformat()
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.astimezone(UTC)
    except OverflowError:
        raise ValueError("The time is out of range") from None


Text = Annotated[str, AfterValidator(mend_surrogates)]
Time = Annotated[AwareDatetime, Strict(False), AfterValidator(_in_utc)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Tokens = Annotated[int, Field(ge=0, lt=2**63)]


class ExportModel(BaseModel):
    # An unknown field is refused, since ignoring it would lose data silently.
    model_config = ConfigDict(strict=True, extra="forbid")

    def encode(self) -> bytes:
        return f"{to_json(self.model_dump(exclude_defaults=True))}\n".encode()


class ExportedUsage(ExportModel):
    input_tokens: Tokens = 0
    output_tokens: Tokens = 0
    cached_tokens: Tokens = 0

    @classmethod
    def of(cls, usage: Usage) -> Self:
        return cls.model_validate(usage, from_attributes=True)

    def to_usage(self) -> Usage:
        return Usage(self.input_tokens, self.output_tokens, self.cached_tokens)


_NO_USAGE = ExportedUsage()


class ExportedSummary(ExportModel):
    through: Annotated[Count, Field(ge=1)]
    text: Text


class ExportedFailure(ExportModel):
    message: str
    kind: Annotated[ErrorKind, Strict(False)] | None = None
    retryable: bool = False


class ExportedCall(ExportModel):
    id: str
    name: str
    arguments: str


class ExportedMessage(ExportModel):
    role: Annotated[Role, Strict(False)]
    text: Text
    created_at: Time
    attempt: Count = 0
    tool_calls: list[ExportedCall] = []
    tool_call_id: str | None = None
    is_error: bool = False
    reasoning: str = ""
    opaque: dict[str, Any] | None = None
    parts: list[dict[str, Any]] = []
    author: Annotated[Text, Field(min_length=1)] | None = None
    metadata: dict[str, Any] = {}

    @classmethod
    def of(cls, row: MessageRecord) -> Self:
        content = row.content
        return cls(
            role=content.role,
            text=content.text,
            created_at=to_datetime(row.created_at),
            attempt=row.attempt,
            tool_calls=[
                ExportedCall(id=call.id, name=call.name, arguments=call.arguments)
                for call in content.tool_calls
            ],
            tool_call_id=content.tool_call_id,
            is_error=content.is_error,
            reasoning=content.reasoning,
            opaque=None if content.opaque is None else dict(content.opaque),
            parts=[part_to_json(part) for part in content.parts],
            author=content.author,
            metadata=json.loads(row.metadata or "{}"),
        )

    def to_record(self, turn: int, seq: int) -> MessageRecord:
        calls = tuple(ToolCall(call.id, call.name, call.arguments) for call in self.tool_calls)
        content = PromptMessage(
            role=self.role,
            text=self.text,
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
            is_error=self.is_error,
            reasoning=self.reasoning,
            opaque=self.opaque,
            parts=tuple(map(part_from_json, self.parts)),
            author=self.author,
        )
        metadata = encode_metadata(self.metadata, sys.maxsize)
        return MessageRecord(turn, seq, self.attempt, to_stamp(self.created_at), content, metadata)


class ExportedNote(ExportModel):
    # Its place among the turn's rows. The messages fill the other places, beginning with 0.
    seq: Annotated[Count, Field(ge=1)]
    kind: str
    data: dict[str, Any] = {}
    created_at: Time
    attempt: Count = 0

    @classmethod
    def of(cls, note: NoteRecord) -> Self:
        return cls(
            seq=note.seq,
            kind=note.kind,
            data=dict(note.data),
            created_at=to_datetime(note.created_at),
            attempt=note.attempt,
        )

    def to_record(self, turn: int, seq: int) -> NoteRecord:
        return NoteRecord(turn, seq, self.attempt, to_stamp(self.created_at), self.kind, self.data)


class ExportedFit(ExportModel):
    model: Text
    turn: Count
    max_tokens: Count | None = None
    skip_through: Count = 0


class TurnLine(ExportModel):
    type: Literal["turn"]
    number: Count
    status: Annotated[TurnStatus, Strict(False)]
    attempt: Count = 0
    request_id: Text | None = None
    fingerprint: Annotated[str, Field(pattern="^([0-9a-f]{2})+$")] | None = None
    refused: bool = False
    finish_reason: Text | None = None
    failure: ExportedFailure | None = None
    usage: ExportedUsage = _NO_USAGE
    metadata: dict[str, Any] = {}
    messages: Annotated[list[ExportedMessage], Field(min_length=1)]
    notes: list[ExportedNote] = []
    fit: ExportedFit | None = None
    replaces: Annotated[Count, Field(ge=1)] | None = None
    merged_into: Count | None = None

    @field_validator("status")
    @classmethod
    def _has_ended(cls, status: TurnStatus) -> TurnStatus:
        if status.is_open:
            raise ValueError("No process runs an imported turn. Make it 'interrupted'")
        return status

    @model_validator(mode="after")
    def _notes_have_their_own_places(self) -> Self:
        places = {note.seq for note in self.notes}
        if len(places) < len(self.notes) or max(places, default=0) >= self._size():
            raise ValueError(
                f"Each note needs a seq of its own, below the turn's {self._size()} rows"
            )
        return self

    @model_validator(mode="after")
    def _replaces_an_earlier_turn(self) -> Self:
        if self.replaces and self.replaces >= self.number:
            raise ValueError("A turn can replace only an earlier one")
        return self

    @model_validator(mode="after")
    def _is_merged_into_a_later_turn(self) -> Self:
        later = self.merged_into
        if (self.status is TurnStatus.MERGED) != (later is not None):
            raise ValueError("A turn has merged_into exactly if its status is 'merged'")
        if later is not None and later <= self.number:
            raise ValueError("A turn can be merged only into a later one")
        return self

    def _size(self) -> int:
        return len(self.messages) + len(self.notes)

    @classmethod
    def of(cls, turn: StoredTurn) -> Self:
        record = turn.record
        return cls(
            type="turn",
            number=record.number,
            status=record.status,
            attempt=record.attempt,
            request_id=record.request_id,
            fingerprint=record.fingerprint.hex() if record.fingerprint else None,
            refused=record.refused,
            finish_reason=record.finish_reason,
            failure=ExportedFailure(**record.failure._asdict()) if record.failure else None,
            usage=ExportedUsage.of(record.usage),
            metadata=json.loads(record.metadata or "{}"),
            messages=[
                ExportedMessage.of(row) for row in turn.rows if isinstance(row, MessageRecord)
            ],
            notes=[ExportedNote.of(note) for note in turn.notes],
            fit=ExportedFit(**record.fit._asdict()) if record.fit else None,
            replaces=record.replaces,
            merged_into=record.merged_into,
        )

    def to_turn(self) -> StoredTurn:
        record = TurnRecord(
            number=self.number,
            status=self.status,
            attempt=self.attempt,
            size=self._size(),
            request_id=self.request_id,
            fingerprint=bytes.fromhex(self.fingerprint) if self.fingerprint else None,
            refused=self.refused,
            finish_reason=self.finish_reason,
            failure=Failure(**dict(self.failure)) if self.failure else None,
            usage=self.usage.to_usage(),
            metadata=encode_metadata(self.metadata, sys.maxsize),
            fit=Fit(**dict(self.fit)) if self.fit else None,
            replaces=self.replaces,
            merged_into=self.merged_into,
        )
        notes, messages = {note.seq: note for note in self.notes}, iter(self.messages)
        rows = [
            (notes.get(seq) or next(messages)).to_record(self.number, seq)
            for seq in range(record.size)
        ]
        return StoredTurn(record, tuple(rows))


class EndLine(ExportModel):
    """The closing line, without which a file that was cut between sessions would seem whole."""

    type: Literal["end"]
    sessions: Count
    charges: Count = 0


class ExportedEffect(ExportModel):
    turn: Count
    name: Text
    arguments: Text
    result: Text


class ExportedEffects(ExportModel):
    """The note of the tools that ran in replaced turns."""

    seen: list[Count] = []
    calls: Annotated[list[ExportedEffect], Field(max_length=MAX_CALLS)] = []
    dropped: Count = 0

    @field_validator("seen")
    @classmethod
    def _are_spans(cls, seen: list[int]) -> list[int]:
        if len(seen) % 2 or seen != sorted(set(seen)):
            raise ValueError("It must be pairs of turn numbers, in rising order")
        return seen

    @classmethod
    def of(cls, stored: Summary) -> Self:
        seen, calls, dropped = Effects.load(stored)
        exported = [ExportedEffect(**each._asdict()) for each in calls]
        return cls(seen=list(seen.bounds), calls=exported, dropped=dropped)

    def to_summary(self) -> Summary:
        calls = tuple(Effect(**dict(each)) for each in self.calls)
        return Summary(1, Effects(Replaced(tuple(self.seen)), calls, self.dropped).dump())


class ExportedReminder(ExportModel):
    name: str
    due: Time
    data: Any = None
    queue: str = "default"
    failures: Count = 0

    @classmethod
    def of(cls, record: ReminderRecord) -> Self:
        shown = {"due": to_datetime(record.due), "data": json.loads(record.data)}
        return cls.model_validate(record._asdict() | shown)

    def to_record(self) -> ReminderRecord:
        name, queue = check_part("name", self.name), check_part("queue", self.queue)
        data = encode_json(
            "data", self.data, MAX_DATA_BYTES, allow_nan=False, separators=(",", ":")
        )
        return ReminderRecord(to_stamp(self.due), name, queue, data, self.failures)


class SessionLine(ExportModel):
    type: Literal["session"]
    tenant: str
    user: str
    source: str
    conversation: str
    title: Text | None = None
    created_at: Time
    updated_at: Time
    # That many turn lines follow, so a file that was cut short shows it.
    turns: Annotated[Count, Field(ge=1)]
    # And then that many attachment lines.
    attachments: Count = 0
    usage: ExportedUsage = _NO_USAGE
    cut: Count = 0
    summary_in_use: ExportedSummary | None = None
    latest_summary: ExportedSummary | None = None
    effects: ExportedEffects | None = None
    reminders: Annotated[list[ExportedReminder], Field(max_length=MAX_REMINDERS)] = []

    @field_validator("reminders")
    @classmethod
    def _can_be_stored(cls, reminders: list[ExportedReminder]) -> list[ExportedReminder]:
        if len({each.to_record().name for each in reminders}) < len(reminders):
            raise ValueError("Each reminder needs a name of its own")
        return reminders

    @model_validator(mode="after")
    def _marks_are_in_range(self) -> Self:
        summaries = (self.summary_in_use, self.latest_summary)
        in_use, latest = (each.through if each else 0 for each in summaries)
        if max(self.cut, latest) > self.turns:
            raise ValueError("The cut or a summary is past the session's last turn")
        if in_use > latest:
            raise ValueError("summary_in_use is past latest_summary")
        return self

    @classmethod
    def of(cls, session: SessionRecord, marks: Marks, attachments: int = 0) -> Self:
        key = session.key
        return cls(
            type="session",
            tenant=key.tenant,
            user=key.user,
            source=key.source,
            conversation=key.conversation,
            title=session.title,
            created_at=to_datetime(session.created_at),
            updated_at=to_datetime(session.updated_at),
            turns=session.last_turn,
            attachments=attachments,
            usage=ExportedUsage.of(session.usage),
            cut=marks.cut,
            summary_in_use=ExportedSummary(**marks.in_use._asdict()) if marks.in_use else None,
            latest_summary=ExportedSummary(**marks.latest._asdict()) if marks.latest else None,
            effects=ExportedEffects.of(marks.effects) if marks.effects else None,
            reminders=[ExportedReminder.of(each) for each in session.reminders],
        )

    def to_key(self) -> SessionKey:
        return SessionKey(self.tenant, self.user, self.source, self.conversation)

    def to_marks(self) -> Marks:
        summaries = (self.summary_in_use, self.latest_summary)
        in_use, latest = (Summary(s.through, s.text) if s else None for s in summaries)
        return Marks(self.cut, in_use, latest, self.effects.to_summary() if self.effects else None)
