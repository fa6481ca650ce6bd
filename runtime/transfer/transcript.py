"""One conversation from elsewhere, as the readers of every format build it.

Each message passes through `parse_message`, so an import stores only what `append` would.
"""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from runtime.errors import InvalidInputError
from runtime.memory.message_lists import parse_message
from runtime.transfer.left_out import LeftOut, Why
from runtime.validation import check_text, encode_json
from runtime.values.attachments import Attachment, check_attachments, detect_media_type
from runtime.values.limits import Limits
from runtime.values.messages import PromptMessage, Role, ToolCall, is_placeholder
from runtime.values.records import NewMessage

LIMITS = Limits()
_MAX_BYTES = LIMITS.max_message_bytes
_MAX_CALLS = 1000

# Gives the bytes of a file that came beside the conversations, by its id.
FindFile = Callable[[str], bytes | None]


@dataclass(slots=True)
class Transcript:
    line: int | str
    left_out: LeftOut
    name: str | None = None
    title: str | None = None
    # Whether the session takes its times from its messages, and not from the import.
    is_dated: bool = False
    # The time of the messages that are added from now on, as `created_at` takes it.
    at: Any = None
    find_file: FindFile = lambda _: None
    messages: list[NewMessage] = field(default_factory=list)
    _unanswered: list[ToolCall] = field(default_factory=list)
    _calls: int = 0

    def say(self, role: Any, content: Any, **fields: Any) -> None:
        """Add a message, or several if its blocks hold tool calls and results."""
        if not isinstance(content, list):
            self._add(role, content, **fields)
            return
        blocks: list[Any] = []
        before = len(self.messages)
        for block in content:
            match block:
                case {"type": "thinking", "thinking": str(text)} | {
                    "type": "reasoning",
                    "reasoning": str(text),
                }:
                    self.think(text)
                case {"type": "reasoning", "summary": list(summary)}:
                    self.think("\n\n".join(each["text"] for each in summary))
                case {"type": "tool_use" | "tool_result" as kind}:
                    if blocks:
                        self._add(role, blocks, **fields)
                        blocks, fields = [], {}
                    if kind == "tool_use":
                        self.call(block.get("id"), block["name"], block.get("input"))
                    else:
                        call = block.get("tool_use_id"), block.get("name")
                        self.answer(*call, block.get("content"), bool(block.get("is_error")))
                case _:
                    blocks.append(block)
        if blocks or any(fields.values()) or len(self.messages) == before:
            self._add(role, blocks, **fields)

    def think(self, text: str) -> None:
        """Add reasoning, which the assistant's next text or call then joins."""
        if not text:
            return
        if not (self.messages and is_placeholder(self.messages[-1].content)):
            self._add("assistant", "")
        last = self.messages[-1].content
        text = f"{last.reasoning}\n\n{text}" if last.reasoning else text
        self._replace_last(replace(last, reasoning=check_text("reasoning", text, _MAX_BYTES)))

    def call(self, call_id: Any, name: Any, arguments: Any) -> None:
        """Add a call to the assistant's last message, so that parallel calls are one round."""
        self._calls += 1
        function = {"name": name, "arguments": arguments}
        calls = [{"id": call_id or f"call_{self._calls}", "function": function}]
        [call] = parse_message(
            {"role": "assistant", "tool_calls": calls}, _MAX_BYTES
        ).content.tool_calls
        last = self.messages[-1].content if self.messages else None
        if not last or last.role is not Role.ASSISTANT or call.id in _ids(last):
            self._add("assistant", "")
            last = self.messages[-1].content
        if len(last.tool_calls) >= _MAX_CALLS:
            raise InvalidInputError(f"One message can make at most {_MAX_CALLS} tool calls.")
        if not last.tool_calls:
            self._unanswered.clear()
        self._unanswered.append(call)
        self._replace_last(replace(last, tool_calls=(*last.tool_calls, call)))

    def answer(self, call_id: Any, name: Any, content: Any, is_error: bool = False) -> None:
        """Add a result. One with no id answers the first open call, of its name if there is one."""
        if not call_id and self._unanswered:
            named = (call for call in self._unanswered if call.name == name)
            call_id = next(named, self._unanswered[0]).id
        self._unanswered = [call for call in self._unanswered if call.id != call_id]
        if not (content is None or isinstance(content, str) or _are_blocks(content)):
            content = encode_json("A tool's result", content, _MAX_BYTES)
        self._add("tool", content, tool_call_id=call_id or None)
        self._replace_last(replace(self.messages[-1].content, is_error=is_error))

    def pass_over(self, value: Mapping[str, Any], taken: str) -> None:
        """Count each field that has a value and is not among the words of `taken`."""
        names = taken.split()
        for name, held in value.items():
            if held and name not in names:
                self.left_out.add(Why.FIELD, name)

    def _add(self, role: Any, content: Any, **fields: Any) -> None:
        if isinstance(content, list):
            content = self._parts(content, can_attach=str(role).lower() in ("user", "tool"))
        given = {"role": role, "content": content, "created_at": self.at, **fields}
        message = parse_message(given, _MAX_BYTES)
        last = self.messages[-1].content if self.messages else None
        if message.content.role is Role.USER:
            self._unanswered.clear()
        if message.content.role is Role.ASSISTANT and last and _only_reasons(last):
            self.messages.pop()
            message = message._replace(content=replace(message.content, reasoning=last.reasoning))
        self.messages.append(message)

    def _replace_last(self, content: PromptMessage) -> None:
        self.messages[-1] = self.messages[-1]._replace(content=content)

    def _parts(self, blocks: list[Any], can_attach: bool) -> list[Any]:
        texts: list[str] = []
        files: list[Attachment] = []
        for block in blocks:
            match block:
                case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                    texts.append(text)
                    if isinstance(block, dict):
                        self.pass_over(block, "type text refusal start_timestamp stop_timestamp")
                case dict() if _kind(block) in _FILE_KINDS or "image_url" in block:
                    found = self._file(block, files) if can_attach else Why.REPLY_FILE
                    if isinstance(found, Attachment):
                        files.append(found)
                    else:
                        self.left_out.add(found, _kind(block))
                        # What is said next often makes no sense without knowing of the file.
                        texts.append("[A file was not imported.]")
                case _:
                    self.left_out.add(Why.KIND, _kind(block))
        return [*({"text": text} for text in texts), *files]

    def _file(self, block: dict[str, Any], earlier: list[Attachment]) -> Attachment | Why:
        source = block.get("image_url") or block.get("file") or block.get("source") or block
        source = source if isinstance(source, dict) else {"url": source}
        name = source.get("filename") or block.get("filename")
        try:
            if (data := self._bytes(source)) is None:
                return Why.NO_BYTES
            file = Attachment(data, detect_media_type(data) or "", name=name)
            check_attachments([*earlier, file], LIMITS)
        except ValueError:
            return Why.BAD_FILE
        return file

    def _bytes(self, source: dict[str, Any]) -> bytes | None:
        match source:
            case {"url": str(url)} | {"file_data": str(url)} if url.startswith("data:"):
                return Attachment.from_data_url(url).data
            case {"base64": str(text)} | {"data": str(text)} | {"file_data": str(text)}:
                return base64.urlsafe_b64decode(text)  # It takes the usual alphabet too.
            case {"file_id": str(file_id)}:
                return self.find_file(file_id)
        return None


_FILE_KINDS = frozenset(
    {"image", "image_url", "input_image", "file", "input_file", "document", "audio", "video"}
)
_BLOCK_KINDS = _FILE_KINDS | {"text", "input_text", "output_text"}


def _kind(block: Any) -> str:
    if not isinstance(block, dict):
        return type(block).__name__
    return str(block.get("type") or ("file" if {"file", "file_data"} & block.keys() else "block"))


def _are_blocks(content: Any) -> bool:
    """Whether a tool's result is content, and not data of the tool's own that is also a list."""
    return (
        isinstance(content, list)
        and bool(content)
        and all(map(_is_block, content))
        and any(isinstance(each, dict) for each in content)
    )


def _is_block(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, str)
    if _kind(value) in _FILE_KINDS:
        holders = ("image_url", "file", "source", "url", "file_data", "base64", "file_id")
        return any(name in value for name in holders)
    return _kind(value) in _BLOCK_KINDS and isinstance(value.get("text"), str)


def _ids(message: PromptMessage) -> list[str]:
    return [call.id for call in message.tool_calls]


def _only_reasons(message: PromptMessage) -> bool:
    return bool(message.reasoning) and is_placeholder(message)
