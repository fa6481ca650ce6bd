"""Render a Messages request. The same prompt always gives the same bytes."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from runtime.models.files import encoded
from runtime.models.history import portable
from runtime.models.strict_schema import strict_schema
from runtime.models.wire import dump, parse
from runtime.values.attachments import Blobs
from runtime.values.messages import AttachmentRef, PromptMessage, Role, ToolCall, portable_name
from runtime.values.model import Prompt, ToolSpec

Block = dict[str, Any]

_ID_FORM = re.compile("[a-zA-Z0-9_-]+")
_MAX_MARKS = 4
_SAMPLE_CHARS = 1024
# A request must begin and end with the user, and no text may be blank.
_FILLER = "(continue)"


def render(prompt: Prompt, fields: Mapping[str, Any], author: str, *, cache: bool) -> str:
    body = dict(fields)
    _add_tools(body, prompt)
    if prompt.output is not None and (schema := strict_schema(prompt.output)):
        wanted = {"type": "json_schema", "schema": schema}
        body["output_config"] = {"format": wanted, **body.get("output_config", {})}
    system = [m.text for m in prompt.messages if m.role == Role.SYSTEM and m.text.strip()]
    if system:
        body["system"] = [_text(text) for text in system]
    messages: list[Block] = []
    body["messages"] = messages
    prefix = Prefix(body)
    for message in portable(prompt.messages, _ID_FORM):
        if message.role == Role.ASSISTANT:
            if not messages:
                _append(messages, "user", [_text(_FILLER)])
            own = message.opaque or {}
            is_bound = own.get("author") == author and own.get("seal") == prefix.seal(message)
            _append(messages, "assistant", [*_reply(message, own["blocks"] if is_bound else ())])
        elif message.role == Role.TOOL:
            _append(messages, "user", [_result(message, prompt.attachments)])
        elif message.role == Role.USER:
            _append(messages, "user", _content(message, prompt.attachments) or [_text(_FILLER)])
    if not messages or messages[-1]["role"] != "user":
        _append(messages, "user", [_text(_FILLER)])
    thinking = body.get("thinking")
    if (
        isinstance(thinking, dict)
        and thinking.get("type") == "enabled"
        and _is_tool_loop_without_thinking(messages)
    ):
        del body["thinking"]
    if cache:
        _add_cache_marks(body, _MAX_MARKS - dump(dict(fields)).count('"cache_control":'))
    return dump(body)


def _add_tools(body: dict[str, Any], prompt: Prompt) -> None:
    tools = [*body.pop("tools", ()), *map(_tool, prompt.tools)]
    if not tools:
        body.pop("tool_choice", None)
        # Calls in the history need tools in the request, though none may be called now.
        calls = (call for message in prompt.messages for call in message.tool_calls)
        names = {portable_name(call.name): None for call in calls}
        tools = [_tool(ToolSpec(name, "Not available now.", {})) for name in names]
        if tools:
            body["tool_choice"] = {"type": "none"}
    if tools:
        body["tools"] = tools


def _tool(tool: ToolSpec) -> Block:
    schema = {"type": "object", **tool.parameters}
    return {"name": tool.name, "description": tool.description, "input_schema": schema}


def _append(messages: list[Block], role: str, blocks: list[Block]) -> None:
    if messages and messages[-1]["role"] == role:
        messages[-1]["content"] += blocks
    elif blocks:
        messages.append({"role": role, "content": blocks})


def _reply(message: PromptMessage, layout: Sequence[Block]) -> Iterator[Block]:
    """`layout` has the thinking blocks whole, and the places of the text and calls among them."""
    start, calls = 0, iter(message.tool_calls)
    for block in layout:
        if block["type"] == "text":
            piece = message.text[start : start + block["length"]]
            start += block["length"]
            if piece.strip():
                yield _text(piece)
        elif block["type"] != "tool_use":
            yield dict(block)
        elif call := next(calls, None):
            yield _use(call)
    if (rest := message.text[start:]).strip():
        yield _text(rest)
    yield from map(_use, calls)


def _text(text: str) -> Block:
    return {"type": "text", "text": text}


def _content(message: PromptMessage, blobs: Blobs) -> list[Block]:
    """Files come first, as Anthropic advises."""
    files = [_file(ref, blobs) for ref in message.attachments]
    return [*files, _text(message.text)] if message.text.strip() else files


def _file(ref: AttachmentRef, blobs: Blobs) -> Block:
    source = {"type": "base64", "media_type": ref.media_type, "data": encoded(ref, blobs)}
    if ref.is_image:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, **({"title": ref.name} if ref.name else {})}


def _use(call: ToolCall) -> Block:
    arguments = parse(call.arguments)
    try:
        dump(arguments)
    except ValueError:  # A number such as 1e999 is JSON, but no float.
        arguments = {}
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _result(message: PromptMessage, blobs: Blobs) -> Block:
    content = _content(message, blobs) if message.attachments else message.text
    block = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": content}
    # A result that is marked as an error may hold only text.
    return {**block, "is_error": True} if message.is_error and not message.attachments else block


def _is_tool_loop_without_thinking(messages: list[Block]) -> bool:
    """Whether a tool loop is under way that began with no thinking, and so must go on without."""
    first = None
    for message in reversed(messages):
        kind = message["content"][0]["type"]
        if message["role"] == "assistant":
            first = kind
        elif kind != "tool_result":
            break
    return first in ("text", "tool_use")


def _add_cache_marks(body: dict[str, Any], count: int) -> None:
    """Mark for caching: this request's end, the previous one's, the system text and the tools."""
    asked = [message["content"] for message in body["messages"] if message["role"] == "user"]
    places = [asked[-1], body.get("system"), *asked[-2:-1], body.get("tools")]
    for blocks in [*filter(None, places)][: max(count, 0)]:
        blocks[-1] = {"cache_control": {"type": "ephemeral"}, **blocks[-1]}


class Prefix:
    """A running fingerprint of everything in a request that precedes a reply.

    Signed thinking is valid only after the prompt that produced it. So the fingerprint is stored
    with the reply, and the thinking is sent again only while it still matches. `messages` may grow
    between calls. Cache marks move from one request to the next, so they are left out.
    """

    def __init__(self, body: Mapping[str, Any]) -> None:
        self._body = body
        self._hash = hashlib.sha256()
        self._count = 0

    def seal(self, reply: PromptMessage) -> str:
        """Return the fingerprint of `reply` as the next message."""
        messages: Sequence[Block] = self._body["messages"]
        if not self._count:
            self._add(self._body.get("tools", ()))
            self._add(self._body.get("system", ()))
        for message in messages[self._count :]:
            self._add(message["content"])
        self._count = len(messages)
        sealed = self._hash.copy()
        names = [portable_name(call.name) for call in reply.tool_calls]
        sealed.update(dump([reply.text, names]).encode())
        return sealed.hexdigest()[:32]

    def _add(self, blocks: Iterable[Block]) -> None:
        self._hash.update(dump([*map(_to_hash, blocks)]).encode())


def _to_hash(block: Block) -> Block:
    """Return the block with no cache mark, and with a sample in place of each file.

    Every call would otherwise hash every file twice. The sample need only tell apart two files at
    the same place in one session's prompt, with all the text around them the same.
    """
    bare = {name: value for name, value in block.items() if name != "cache_control"}
    if bare.get("type") in ("image", "document"):
        data = str(bare["source"]["data"])
        bare["source"] = [len(data), data[:: len(data) // _SAMPLE_CHARS + 1], data[-_SAMPLE_CHARS:]]
    elif bare.get("type") == "tool_result" and isinstance(bare["content"], list):
        bare["content"] = [*map(_to_hash, bare["content"])]
    return bare
