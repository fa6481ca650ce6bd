"""Read the sessions of an export, and work out what each adds to the stored one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from runtime.errors import ConflictError
from runtime.storage.base import Write
from runtime.storage.charges import CHARGES_PER_PAGE
from runtime.storage.reminder_writes import RestoreReminders
from runtime.storage.restore import RestoreMarks, RestoreTurns
from runtime.storage.session_writes import Rename
from runtime.transfer.attachments import AttachmentLine, attachments_in, check_attachments_of
from runtime.transfer.charges import ChargeLine, ExportedCharges
from runtime.transfer.documents import BadLineError, Document, errors_at_line
from runtime.transfer.lines import FORMAT, VERSION, EndLine, SessionLine, TurnLine
from runtime.transfer.snapshots import Snapshot
from runtime.values.attachments import Blobs
from runtime.values.keys import SessionKey
from runtime.values.messages import TurnStatus
from runtime.values.records import NO_MARKS, NoteRecord, StoredTurn, to_stamp


class ExportedSession(NamedTuple):
    line: int
    key: SessionKey
    session: SessionLine
    turns: list[StoredTurn]
    blobs: Blobs

    def changes(self, stored: Snapshot | None) -> list[Write[Any]]:
        key, session = self.key, self.session
        writes: list[Write[Any]] = []
        if turns := self._new_turns(stored.turns if stored else []):
            times = to_stamp(session.created_at), to_stamp(session.updated_at)
            blobs = {ref.id: self.blobs[ref.id] for ref in attachments_in(turns)}
            writes.append(RestoreTurns(key, turns, *times, session.usage.to_usage(), blobs=blobs))

        # A title has no time, so only new turns show that the file's is the later one.
        title = stored.session.title if stored else None
        if session.title is not None and session.title != title and (turns or title is None):
            writes.append(Rename(key, session.title))

        # Without new turns the file may be the older one, and its reminders may have fired since.
        if turns and session.reminders:
            reminders = tuple(each.to_record() for each in session.reminders)
            writes.append(RestoreReminders(key, reminders))

        marks = before = stored.marks if stored else NO_MARKS
        if any(
            turn.record.replaces for turn in (stored.turns if stored else [])[len(self.turns) :]
        ):
            return writes  # The file's summaries may hold words that have since been replaced.
        if any(turn.record.replaces for turn in self.turns[len(stored.turns) if stored else 0 :]):
            marks = before = NO_MARKS  # And here the stored ones may.
        cut, in_use, latest, effects = session.to_marks()
        if effects and (marks.effects is None or turns):
            marks = marks._replace(effects=effects)
        if cut > marks.cut:
            marks = marks._replace(cut=cut, in_use=in_use or marks.in_use)
        if latest and (marks.latest is None or latest.through > marks.latest.through):
            marks = marks._replace(latest=latest)
        if marks != before:
            writes.append(RestoreMarks(key, marks))
        return writes

    def needs_format_2(self) -> bool:
        if (
            self.session.effects
            or self.session.reminders
            or any(turn.record.replaces or turn.record.merged_into for turn in self.turns)
        ):
            return True
        rows = (row for turn in self.turns for row in turn.rows)
        return any(isinstance(row, NoteRecord) or row.content.parts for row in rows)

    def _new_turns(self, stored: list[StoredTurn]) -> list[StoredTurn]:
        brings_more = len(self.turns) > len(stored)
        for index, (ours, theirs) in enumerate(zip(stored, self.turns, strict=False)):
            if ours == theirs or (not brings_more and _leads_to(theirs, ours)):
                continue
            if index == len(stored) - 1 and _leads_to(ours, theirs):
                return self.turns[index:]
            raise ConflictError(f"Its turn {index + 1} differs from the stored one.")
        return self.turns[len(stored) :]


def _leads_to(earlier: StoredTurn, later: StoredTurn) -> bool:
    """Whether these can be two states of one turn."""
    old, new = earlier.record, later.record
    if old.replaces != new.replaces:
        return False
    if earlier.rows != later.rows[: old.size] or old.request_id not in (None, new.request_id):
        return False
    if old.attempt != new.attempt:
        return old.attempt < new.attempt
    # It was exported while open, or messages were appended to it.
    return old.status is TurnStatus.INTERRUPTED or (old.attempt == 0 and old.size < new.size)


def is_header(value: Any) -> bool:
    return isinstance(value, dict) and value.get("format") == FORMAT


def read_exported(documents: Iterator[Document]) -> Iterator[ExportedSession | ExportedCharges]:
    """Yield each session, and pages of charges. If some are missing, raise only after the rest."""
    start: int | None = None  # The first line of an export that is not yet closed.
    count = charges = 0
    page: ExportedCharges | None = None
    gap: BadLineError | None = None
    for line, value in documents:
        if page and (_type(value) != "charge" or len(page.rows) == CHARGES_PER_PAGE):
            yield page
            page = None
        if is_header(value):  # It comes again where exports were joined.
            _check_version(line, value.get("version"))
            if start is not None:
                gap = gap or _cut_off(start)
            start, count, charges = line, 0, 0
        elif _type(value) == "end":
            with errors_at_line(line):
                end = EndLine.model_validate(value)
            for name, held in (("sessions", count), ("charges", charges)):
                if (written := getattr(end, name)) != held:
                    cause = f"The closing line counts {written} {name}, but the export holds {held}"
                    gap = gap or BadLineError(line, f"{cause}. Export again, or mend the count")
            start, count, charges = None, 0, 0
        elif _type(value) == "charge":
            page = page or ExportedCharges(line, [])
            with errors_at_line(line):
                page.rows.append(ChargeLine.model_validate(value).to_row())
            start, charges = start or line, charges + 1
        elif _type(value) == "session":
            with errors_at_line(line):
                session = SessionLine.model_validate(value)
                key = session.to_key()
            start, count = start or line, count + 1
            turns = _read_turns(documents, line, session.turns)
            blobs = _read_blobs(documents, line, session.attachments)
            with errors_at_line(line):
                for turn in turns:
                    check_attachments_of(turn, blobs)
            yield ExportedSession(line, key, session, turns, blobs)
        else:
            raise BadLineError(
                line, f"A line of type 'session' or 'end' must come here{_found(value)}"
            )
    if page:
        yield page
    if start is not None:
        gap = gap or _cut_off(start)
    if gap is not None:
        raise gap


def _check_version(line: int, version: object) -> None:
    if type(version) is not int:
        raise BadLineError(line, f"version must be an integer, not {version!r:.20}")
    if version not in range(1, VERSION + 1):
        raise BadLineError(
            line,
            f"The export has version {version!r:.20}, and this release reads 1 to {VERSION}. "
            "Upgrade session-runtime",
        )


def _cut_off(start: int) -> BadLineError:
    return BadLineError(
        start,
        "The export that begins here has no closing line, so sessions may be missing. "
        "Copy or export it again",
    )


def _type(value: Any) -> Any:
    return value.get("type") if isinstance(value, dict) else None


def _found(value: Any) -> str:
    """The end of a sentence that says what stands in the place of the line that was expected."""
    if not isinstance(value, dict):
        return "" if value is None else ". This line is not an object"
    if "type" not in value:
        return f". This line has no field 'type', only {', '.join(map(repr, value)):.80}"
    return f". This line's type is {value['type']!r:.40}"


def _read_blobs(documents: Iterator[Document], start: int, count: int) -> Blobs:
    blobs = {}
    for number in range(1, count + 1):
        line, value = next(documents, (start, None))
        if _type(value) != "attachment":
            raise BadLineError(
                line,
                f"Attachment {number} of {count} is missing from the session on line {start}"
                + _found(value),
            )
        with errors_at_line(line):
            attachment = AttachmentLine.model_validate(value)
            blobs[attachment.id] = attachment.to_bytes()
    return blobs


def _read_turns(documents: Iterator[Document], start: int, count: int) -> list[StoredTurn]:
    turns = []
    requests: set[str] = set()
    line = start
    for number in range(1, count + 1):
        line, value = next(documents, (line + 1, None))
        if _type(value) != "turn":
            raise BadLineError(
                line,
                f"Turn {number} of {count} is missing from the session on line {start}"
                + _found(value),
            )
        with errors_at_line(line):
            turn = TurnLine.model_validate(value).to_turn()
        if turn.record.number != number:
            raise BadLineError(line, f"Turn {number} must come here, not {turn.record.number}")
        if (request := turn.record.request_id) is not None:
            if request in requests:
                raise BadLineError(line, "An earlier turn has the same request_id")
            requests.add(request)
        turns.append(turn)
    return turns
