"""The table of formats, and the walk that finds conversations among a file's JSON values."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from runtime.transfer import chat_apps, frameworks
from runtime.transfer.documents import BadLineError, Document, errors_at_line
from runtime.transfer.left_out import LeftOut
from runtime.transfer.lines import FORMAT
from runtime.transfer.transcript import FindFile, Transcript


class Format(NamedTuple):
    name: str
    matches: Callable[[dict[str, Any]], object]
    read: Callable[[dict[str, Any], Transcript], None]


def _is_open_webui(value: dict[str, Any]) -> bool:
    return isinstance(chat := value.get("chat"), dict) and "history" in chat


def _is_librechat(value: dict[str, Any]) -> bool:
    match value.get("messagesTree") or value.get("messages"):
        case [{"isCreatedByUser": _} as first, *_]:
            return "conversationId" in value and "role" not in first
    return False


# In each table, the first format that matches reads the value.
_OPENAI = Format("OpenAI", lambda value: "role" in value, frameworks.read_openai)
_MESSAGES = (
    _OPENAI,
    Format("the OpenAI Agents SDK", frameworks.is_agents_item, frameworks.read_agents_item),
    Format("LangChain", frameworks.langchain_kind, frameworks.read_langchain),
    Format("Pydantic AI", frameworks.is_pydantic_ai, frameworks.read_pydantic_ai),
    Format("ShareGPT", lambda value: "from" in value, frameworks.read_sharegpt),
)
_CONVERSATIONS = (
    Format("ChatGPT", lambda value: "mapping" in value, chat_apps.read_chatgpt),
    Format("Claude", lambda value: "chat_messages" in value, chat_apps.read_claude),
    Format("Open WebUI", _is_open_webui, chat_apps.read_open_webui),
    Format("LibreChat", _is_librechat, chat_apps.read_librechat),
)
_TAKEN = (
    f"import takes its own export, the messages of {', '.join(f.name for f in _MESSAGES)}, "
    f"and the exports of {', '.join(f.name for f in _CONVERSATIONS)} and Chatbot UI"
)

# The conversations of one list of messages, by the name that the messages give.
_Found = dict[str | None, Transcript]


@dataclass(frozen=True, slots=True)
class Finder:
    left_out: LeftOut
    find_file: FindFile = lambda _: None

    def conversations(self, documents: Iterable[Document]) -> Iterator[Transcript]:
        loose: _Found = {}
        for line, value in documents:
            match value:
                case [{"format": name}, *_] if name == FORMAT:
                    cause = "It is an export that was wrapped in an array"
                    raise BadLineError(line, f"{cause}. Give it one value a line: jq -c '.[]'")
                case {"type": "session" | "turn" | "attachment"} if "role" not in value:
                    raise BadLineError(line, "It is part of an export whose first line is missing")
                case {"version": _, "history": list(chats)}:
                    yield from self._chatbot_ui(line, value, chats)
                case [first, *_] if _is_conversation(first):
                    for number, item in enumerate(value, 1):
                        yield from self._conversation(line, item, f"conversation {number}, ")
                case _ if _is_conversation(value):
                    yield from self._conversation(line, value, "")
                case _:
                    self._add(loose, line, value, "", _name(value))
        yield from loose.values()

    def _conversation(self, line: int, value: Any, place: str) -> Iterable[Transcript]:
        if form := _format(_CONVERSATIONS, value):
            to = Transcript(line, self.left_out, is_dated=True, find_file=self.find_file)
            _read(form, value, to, line, place)
            return [to]
        if not _is_conversation(value):
            raise BadLineError(line, place + _unknown(value))
        return self._list(line, value if isinstance(value, dict) else {"messages": value}, place)

    def _list(self, line: int, wrapper: dict[str, Any], place: str) -> Iterable[Transcript]:
        holder = "messages" if "messages" in wrapper else "conversations"
        if not isinstance(messages := wrapper[holder], list):
            raise BadLineError(line, f"{place}{holder} must be a list")
        name, taken = _name(wrapper), f"{holder} title {' '.join(frameworks.NAME_FIELDS)}"
        if holder == "conversations" and wrapper.get("system"):  # ShareGPT keeps it apart.
            messages = [{"from": "system", "value": wrapper["system"]}, *messages]
            taken += " system"
        # One history of Pydantic AI's can hold runs that were each given an id of their own.
        is_one = (
            messages and isinstance(messages[0], dict) and frameworks.is_pydantic_ai(messages[0])
        )
        found: _Found = {}
        for number, message in enumerate(messages, 1):
            own = name or _name(messages[0] if is_one else message)
            self._add(found, line, message, f"{place}message {number}: ", own)
        transcripts = list(found.values()) or [Transcript(line, self.left_out)]
        transcripts[0].pass_over(wrapper, taken)
        for each in transcripts:
            each.title = wrapper.get("title")
        return transcripts

    def _chatbot_ui(self, line: int, export: Any, chats: list[Any]) -> Iterator[Transcript]:
        for number, chat in enumerate(chats, 1):
            place = f"conversation {number}, "
            if not isinstance(chat, dict) or not isinstance(chat.get("messages"), list):
                raise BadLineError(line, place + _unknown(chat))
            wrapper = dict(chat)
            wrapper |= {"chat_id": wrapper.pop("id", None), "title": wrapper.pop("name", None)}
            if prompt := wrapper.pop("prompt", None):
                wrapper["messages"] = [{"role": "system", "content": prompt}, *chat["messages"]]
            yield from self._list(line, wrapper, place)
        Transcript(line, self.left_out).pass_over(export, "version history")

    def _add(self, found: _Found, line: int, value: Any, place: str, name: str | None) -> None:
        if name not in found:
            found[name] = Transcript(line, self.left_out, name)
        read_message(value, found[name], line, place)


def read_message(value: Any, to: Transcript, line: int | str, place: str = "") -> None:
    if (form := _format(_MESSAGES, value)) is None:
        raise BadLineError(line, place + _unknown(value))
    to.is_dated |= form is not _OPENAI
    _read(form, value, to, line, place)


def _read(form: Format, value: Any, to: Transcript, line: int | str, place: str) -> None:
    with errors_at_line(line, place):
        # Readers take a format's shape for granted, and a departure from it is reported here.
        try:
            form.read(value, to)
        except KeyError as field:
            raise ValueError(f"It looks like {form.name}'s, but lacks the field {field}") from None
        except (TypeError, AttributeError) as error:
            cause = f"It looks like {form.name}'s, but a field has the wrong type ({error})"
            raise ValueError(cause) from None


def _format(table: Iterable[Format], value: Any) -> Format | None:
    if not isinstance(value, dict):
        return None
    return next((each for each in table if each.matches(value)), None)


def _is_conversation(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, list)
    if "messages" in value:
        return value.get("type") != "turn"
    return "role" not in value and (
        "conversations" in value or bool(_format(_CONVERSATIONS, value))
    )


def _name(value: Any) -> str | None:
    names = (value.get(each) for each in frameworks.NAME_FIELDS if isinstance(value, dict))
    return next((str(name) for name in names if type(name) in (str, int) and name != ""), None)


def _unknown(value: Any) -> str:
    match value:
        case {"type": str(kind)}:
            found = f"an object of type {kind!r:.40} with no role"
        case dict():
            found = f"an object with the fields {list(value)[:12]!r:.200} and no role"
        case list():
            found = "an array"
        case _:
            found = f"the value {value!r:.40}"
    return f"Found {found}, which is no message or conversation. {_TAKEN}"
