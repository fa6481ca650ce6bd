"""Read OpenAI-style message lists, and work out what each adds to the stored session."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

from runtime.errors import ConflictError
from runtime.memory.message_lists import parse_message
from runtime.storage.base import Write
from runtime.storage.session_writes import Append, Rename
from runtime.transfer.documents import BadLineError, Document, errors_at_line
from runtime.transfer.snapshots import Snapshot
from runtime.validation import mend_surrogates
from runtime.values.keys import MAX_PART_LENGTH, SessionKey
from runtime.values.limits import Limits
from runtime.values.messages import PromptMessage
from runtime.values.records import NewMessage, now

_NAME_FIELDS = ("conversation", "conversation_id", "session_id", "thread_id", "chat_id")
_MAX_BYTES = Limits().max_message_bytes


@dataclass(frozen=True, slots=True)
class Destination:
    tenant: str = "local"
    user: str = "me"
    source: str = "default"
    conversation: str | None = None


class PlainSession(NamedTuple):
    line: int
    key: SessionKey
    title: str | None
    messages: list[NewMessage]

    def changes(self, stored: Snapshot | None) -> list[Write[Any]]:
        rows = [row for turn in stored.turns for row in turn.messages] if stored else []
        for number, (row, message) in enumerate(zip(rows, self.messages, strict=False), 1):
            if _said(row.content) != _said(message.content):
                raise ConflictError(f"Its message {number} differs from the stored one.")
        writes: list[Write[Any]] = []
        if new := self.messages[len(rows) :]:
            writes.append(Append(self.key, new, now()))
        if self.title and (stored is None or stored.session.title is None):
            writes.append(Rename(self.key, self.title))
        return writes

    def needs_format_2(self) -> bool:
        return any(message.content.parts for message in self.messages)


@dataclass(slots=True)
class _Conversation:
    line: int
    name: str | None = None
    title: str | None = None
    messages: list[NewMessage] = field(default_factory=list)


def _said(message: PromptMessage) -> tuple[Any, ...]:
    calls = [(call.id, call.name, call.arguments) for call in message.tool_calls]
    files = (ref.id for ref in message.attachments)
    return message.role.value, message.text, calls, message.tool_call_id, *files


def read_plain(documents: Iterable[Document], to: Destination) -> Iterator[PlainSession]:
    conversations = (each for each in _conversations(documents) if each.messages)
    first = list(islice(conversations, 2))
    for each in chain(first, conversations):
        if to.conversation and len(first) == 1:
            name = to.conversation
        elif each.name:
            name = f"{to.conversation}-{each.name}" if to.conversation else each.name
        else:
            # By content, so that a name outlives a shuffle of the file or an addition to it.
            said = json.dumps([_said(message.content) for message in each.messages])
            suffix = f"-{hashlib.blake2b(said.encode(), digest_size=8).hexdigest()}"
            name = (to.conversation or "imported")[: MAX_PART_LENGTH - len(suffix)] + suffix
        with errors_at_line(each.line):
            key = SessionKey(to.tenant, to.user, to.source, name)
        yield PlainSession(each.line, key, each.title, each.messages)


def _conversations(documents: Iterable[Document]) -> Iterator[_Conversation]:
    loose: dict[str | None, _Conversation] = {}
    for line, value in documents:
        if isinstance(value, list) and value and _holds_messages(value[0]):
            for number, item in enumerate(value, 1):
                yield from _from_list(line, item, f"conversation {number}, ")
        elif _holds_messages(value):
            yield from _from_list(line, value, "")
        elif isinstance(value, dict) and value.get("type") in ("session", "turn", "attachment"):
            raise BadLineError(line, "It is part of an export whose first line is missing")
        else:
            _add(loose, line, value, "")
    yield from loose.values()


def _holds_messages(value: Any) -> bool:
    if isinstance(value, dict):
        return "messages" in value and value.get("type") != "turn"
    return isinstance(value, list)


def _from_list(line: int, value: Any, place: str) -> Iterable[_Conversation]:
    wrapper = value if isinstance(value, dict) else {"messages": value}
    if not isinstance(messages := wrapper.get("messages"), list):
        raise BadLineError(line, f"{place}messages must be a list")
    found: dict[str | None, _Conversation] = {}
    for number, message in enumerate(messages, 1):
        _add(found, line, message, f"{place}message {number}: ", _name(wrapper))
    if isinstance(title := wrapper.get("title"), str):
        for conversation in found.values():
            conversation.title = mend_surrogates(title)
    return found.values()


def _add(
    found: dict[str | None, _Conversation],
    line: int,
    value: Any,
    place: str,
    name: str | None = None,
) -> None:
    with errors_at_line(line, place):
        message = parse_message(value, _MAX_BYTES)
    name = name or _name(value)
    found.setdefault(name, _Conversation(line, name)).messages.append(message)


def _name(value: dict[str, Any]) -> str | None:
    names = (value.get(each) for each in _NAME_FIELDS)
    return next((str(name) for name in names if type(name) in (str, int) and name != ""), None)
