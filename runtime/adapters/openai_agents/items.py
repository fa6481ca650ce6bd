"""A session's turns as the SDK's items.

A turn keeps each response in that form, which has what the transcript lacks, such as sealed
reasoning. The question and the tools' results come from the transcript alone, so that no bytes and
no recalled text are stored twice. So does all of a turn that kept nothing.
"""

from base64 import b64decode, b64encode
from typing import Any, NamedTuple

from agents import ItemHelpers, Tool
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types.responses import ResponseFunctionToolCall

from runtime import Attachment, InvalidInputError, PromptMessage, PromptTurn, Role, TurnContext
from runtime.adapters.base import joined_turns

RESPONSES = "openai_agents"

Item = dict[str, Any]


class Exchange(NamedTuple):
    """The items of one response, and the results that its calls have, by their ids."""

    items: list[Item]
    results: dict[str | None, PromptMessage]


def calls_in(items: list[Item]) -> dict[str, Item]:
    return {item["call_id"]: item for item in items if item.get("type") == "function_call"}


def exchanges_of(source: PromptTurn) -> list[Exchange]:
    readable: list[Exchange] = []
    for message in source.messages:
        if message.role is Role.ASSISTANT:
            readable.append(Exchange(_items_of(message), {}))
        elif message.role is Role.TOOL:
            readable[-1].results[message.tool_call_id] = message
    kept = source.kept(RESPONSES)
    rounds = [each for each in readable if calls_in(each.items)]
    kept_ids = [list(calls) for calls in map(calls_in, kept) if calls]
    # Another kind of agent may have made some of the turn's attempts.
    if not kept or kept_ids != [list(calls_in(each.items)) for each in rounds]:
        return readable
    results = (each.results for each in rounds)
    exchanges = [Exchange(items, next(results) if calls_in(items) else {}) for items in kept]
    if calls_in(kept[-1]) and not calls_in(readable[-1].items):
        exchanges.append(readable[-1])  # A tool's result was the reply.
    return exchanges


def _items_of(message: PromptMessage) -> list[Item]:
    items: list[Item] = [{"role": "assistant", "content": message.text}] if message.text else []
    return items + [
        {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
        for c in message.tool_calls
    ]


def as_output(item: Item) -> Item:
    """Return an item as a response must have it. Only text from the transcript needs a change."""
    if "type" in item:
        return item
    content = [{"type": "output_text", "text": item["content"], "annotations": []}]
    fields = {"type": "message", "id": FAKE_RESPONSES_ID, "status": "completed"}
    return {**item, **fields, "content": content}


class PastCallIds:
    """The SDK keeps only the latest call with an id, and some servers reuse theirs in every turn.

    So the SDK sees the calls of earlier turns under aliases. A request has the provider's own ids
    again, except where two would be the same.
    """

    def __init__(self) -> None:
        self._originals: dict[str, str] = {}

    def hide(self, items: list[Item]) -> list[Item]:
        """`items` are one response and the results of its calls."""
        aliases: dict[Any, str] = {}
        for call_id in calls_in(items):
            aliases[call_id] = f"past_call_{len(self._originals)}"
            self._originals[aliases[call_id]] = call_id
        return _renamed(items, aliases)

    def restore(self, items: list[Item]) -> list[Item]:
        taken = {item.get("call_id") for item in items}
        originals = {}
        for alias, call_id in self._originals.items():
            if call_id not in taken:
                taken.add(call_id)
                originals[alias] = call_id
        return _renamed(items, originals)


def _renamed(items: list[Item], ids: dict[Any, str]) -> list[Item]:
    return [{**i, "call_id": ids[i["call_id"]]} if i.get("call_id") in ids else i for i in items]


async def input_of(turn: TurnContext, past_ids: PastCallIds) -> list[Any]:
    """Return the earlier turns, and this one's question."""
    items: list[Item] = []
    for source in joined_turns(turn):
        for message in source.messages:
            if message.role is Role.USER:
                items.append({"role": "user", "content": await content_of(turn, message)})
        for exchange in exchanges_of(source) if source.number != turn.number else ():
            outputs = [
                {"type": "function_call_output", "call_id": k, "output": await content_of(turn, m)}
                for k, m in exchange.results.items()
            ]
            # llama.cpp refuses an assistant's message that has no `type`.
            items += past_ids.hide([*map(as_output, exchange.items), *outputs])
    return items


async def content_of(turn: TurnContext, message: PromptMessage) -> str | list[Item]:
    """Return a question or a tool's result with its files."""
    if not message.attachments:
        return message.text
    parts: list[Item] = [{"type": "input_text", "text": message.text}] if message.text else []
    for ref in message.attachments:
        if (data := await turn.attachment(ref)) is None:
            parts.append({"type": "input_text", "text": ref.placeholder})
            continue
        url = f"data:{ref.media_type};base64,{b64encode(data).decode()}"
        if ref.is_image:
            parts.append({"type": "input_image", "image_url": url, "detail": "auto"})
        else:
            parts.append({"type": "input_file", "file_data": url, "filename": ref.name or "a.pdf"})
    return parts


async def to_tool_output(turn: TurnContext, result: PromptMessage) -> Any:
    """Return a stored result as a tool would have returned it."""
    if isinstance(content := await content_of(turn, result), str):
        return content
    return [{**part, "type": part["type"].removeprefix("input_")} for part in content]


def to_result(tool: Tool, value: Any) -> Any:
    """Return what the model sees of a tool's output, as `TurnContext.finish_call` takes it."""
    if isinstance(value, str):
        return value
    call = ResponseFunctionToolCall(type="function_call", call_id="", name="", arguments="")
    output: Any = ItemHelpers.tool_call_output_item(
        call,
        value,
        output_json_schema=getattr(tool, "output_json_schema", None),
        output_type_adapter=getattr(tool, "_output_type_adapter", None),
    )["output"]
    if isinstance(output, str):
        return output
    parts = [_from_part(part) for part in output]
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if texts == parts else parts


def _from_part(part: Item) -> Attachment | str:
    if "text" in part:
        return str(part["text"])
    source = part.get("image_url") or part.get("file_data") or ""
    head, _, data = source.rpartition(";base64,")
    try:
        media_type = head.removeprefix("data:") or "application/pdf"
        return Attachment(b64decode(data, validate=True), media_type, name=part.get("filename"))
    except (InvalidInputError, ValueError):
        return "[A file, which was not stored.]"
