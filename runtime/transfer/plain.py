"""Name conversations from elsewhere, and work out what each adds to the stored session."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from runtime.errors import ConflictError
from runtime.storage.base import Write
from runtime.storage.restore import RestoreStart
from runtime.storage.session_writes import Append, Rename
from runtime.transfer.documents import errors_at_line
from runtime.transfer.left_out import Why
from runtime.transfer.snapshots import Snapshot
from runtime.transfer.transcript import Transcript
from runtime.validation import mend_surrogates
from runtime.values.keys import MAX_PART_LENGTH, SessionKey
from runtime.values.messages import PromptMessage
from runtime.values.records import NewMessage, now


@dataclass(frozen=True, slots=True)
class Destination:
    tenant: str = "local"
    user: str = "me"
    source: str = "default"
    conversation: str | None = None


class PlainSession(NamedTuple):
    line: int | str
    key: SessionKey
    title: str | None
    messages: list[NewMessage]
    is_dated: bool

    def changes(self, stored: Snapshot | None) -> list[Write[Any]]:
        rows = [row for turn in stored.turns for row in turn.messages] if stored else []
        for number, (row, message) in enumerate(zip(rows, self.messages, strict=False), 1):
            if _said(row.content) != _said(message.content):
                raise ConflictError(f"Its message {number} differs from the stored one.")
        writes: list[Write[Any]] = []
        if new := self.messages[len(rows) :]:
            at = now()
            times = [min(each.created_at, at) for each in new if each.created_at is not None]
            if self.is_dated and times:
                writes.append(RestoreStart(self.key, min(times)))
                at = max(times)
            writes.append(Append(self.key, new, at))
        if self.title and (stored is None or stored.session.title is None):
            writes.append(Rename(self.key, self.title))
        return writes

    def needs_format_2(self) -> bool:
        return any(message.content.parts for message in self.messages)


def _said(message: PromptMessage) -> tuple[Any, ...]:
    calls = [(call.id, call.name, call.arguments) for call in message.tool_calls]
    files = (ref.id for ref in message.attachments)
    return message.role.value, message.text, calls, message.tool_call_id, *files


def name_sessions(transcripts: Iterable[Transcript], to: Destination) -> Iterator[PlainSession]:
    conversations = _with_messages(transcripts)
    first = list(islice(conversations, 2))
    for each in chain(first, conversations):
        if to.conversation and len(first) == 1:
            name = to.conversation
        elif each.name:
            name = f"{to.conversation}-{each.name}" if to.conversation else str(each.name)
        else:
            # By content, so that a name outlives a shuffle of the file or an addition to it.
            said = json.dumps([_said(message.content) for message in each.messages])
            suffix = f"-{hashlib.blake2b(said.encode(), digest_size=8).hexdigest()}"
            name = (to.conversation or "imported")[: MAX_PART_LENGTH - len(suffix)] + suffix
        with errors_at_line(each.line):
            key = SessionKey(to.tenant, to.user, to.source, name)
        title = mend_surrogates(each.title) if isinstance(each.title, str) else None
        yield PlainSession(each.line, key, title, each.messages, each.is_dated)


def _with_messages(transcripts: Iterable[Transcript]) -> Iterator[Transcript]:
    for each in transcripts:
        if each.messages:
            yield each
        else:
            each.left_out.add(Why.EMPTY, "conversations")
