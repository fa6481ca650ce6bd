"""Readers of one conversation, as a chat app exports it."""

import json
from typing import Any

from runtime.errors import InvalidInputError
from runtime.transfer.left_out import Why
from runtime.transfer.transcript import Transcript


def _branch(nodes: dict[Any, Any], leaf: Any, parent: str, to: Transcript) -> list[Any]:
    """The nodes from the root to `leaf`, or to the last node if the file names no leaf."""
    if leaf is None:
        leaf = next(reversed(nodes), None)
    elif leaf not in nodes:
        raise InvalidInputError(f"Its current message, {leaf!r:.60}, is missing.")
    path = {}
    while leaf in nodes:
        if leaf in path:
            raise InvalidInputError(f"Its message {leaf!r:.60} is its own ancestor.")
        path[leaf] = nodes[leaf]
        leaf = nodes[leaf].get(parent)
    to.left_out.add(Why.BRANCH, "messages", len(nodes) - len(path))
    return list(reversed(path.values()))


def _listed_branch(messages: list[Any], key: str, parent: str, to: Transcript) -> list[Any]:
    """The branch of the last message. Where messages name no parents, they are one branch."""
    if not any(each.get(parent) for each in messages):
        return messages
    return _branch({each[key]: each for each in messages}, None, parent, to)


def read_chatgpt(chat: dict[str, Any], to: Transcript) -> None:
    to.name, to.title = chat.get("conversation_id") or chat.get("id"), chat.get("title")
    to.at = chat.get("create_time")
    for node in _branch(chat["mapping"], chat.get("current_node"), "parent", to):
        if message := node.get("message"):
            to.at = message.get("create_time") or to.at
            _read_chatgpt_message(message, to)
    to.pass_over(chat, "conversation_id id title create_time update_time mapping current_node")


def _read_chatgpt_message(message: dict[str, Any], to: Transcript) -> None:
    role, content = message["author"]["role"], message["content"]
    match content:
        case {"thoughts": list(thoughts)}:
            for thought in thoughts:
                to.think(thought.get("content") or str(thought.get("summary") or ""))
            return
        case {"content_type": "user_editable_context"}:
            role, parts = "system", [content.get("user_profile"), content.get("user_instructions")]
        case {"parts": list(given)}:
            parts = [_chatgpt_part(part) for part in given]
        case {"text": str(text)} | {"result": str(text)}:
            parts = [text]
        case _:
            to.left_out.add(Why.KIND, content["content_type"])
            return
    metadata = message.get("metadata") or {}
    shown = {part.get("file_id") for part in parts if isinstance(part, dict)}
    parts = [part for part in parts if part] + [
        {"type": "file", "file_id": file.get("id"), "filename": file.get("name")}
        for file in metadata.get("attachments") or ()
        if file.get("id") not in shown
    ]
    if role == "tool":
        blocks = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
        to.answer(None, message["author"].get("name"), blocks or "")
    elif role == "assistant" and (tool := message.get("recipient") or "all") != "all":
        to.call(None, tool, _as_arguments("\n".join(parts)))
    elif parts:
        to.say(role, parts)
    else:
        to.left_out.add(Why.EMPTY, "messages")
    to.pass_over(message, "id author content create_time recipient metadata")
    to.pass_over({"metadata": metadata.keys() - {"attachments"}}, "")


def _chatgpt_part(part: Any) -> Any:
    match part:
        case {"content_type": "image_asset_pointer", "asset_pointer": str(pointer)}:
            return {"type": "image", "file_id": pointer.rpartition("/")[2]}
        case {"text": str(text)}:
            return text
        case {"content_type": kind}:
            return {"type": kind}
    return part


def _as_arguments(text: str) -> Any:
    """Providers want an object, and ChatGPT gives some of its tools bare code."""
    try:
        return text if isinstance(json.loads(text), dict) else {"input": text}
    except (ValueError, RecursionError):
        return {"input": text}


def read_claude(chat: dict[str, Any], to: Transcript) -> None:
    to.name, to.title, to.at = chat.get("uuid"), chat.get("name"), chat.get("created_at")
    for message in _listed_branch(chat["chat_messages"], "uuid", "parent_message_uuid", to):
        to.at = message.get("created_at") or to.at
        # `text` repeats the blocks, and older exports have nothing else.
        blocks = list(message.get("content") or filter(None, [message.get("text")]))
        # The export has the text that was read from a document, but the bytes of no file.
        documents = message.get("attachments") or ()
        read = {each.get("file_name") for each in documents}
        blocks += [_text(each) or {"type": "file"} for each in documents]
        files = message.get("files") or ()
        blocks += [{"type": "file"} for each in files if each.get("file_name") not in read]
        if blocks:
            to.say("user" if message["sender"] == "human" else message["sender"], blocks)
        else:
            to.left_out.add(Why.EMPTY, "messages")
        taken = "uuid parent_message_uuid sender text content attachments files"
        to.pass_over(message, f"{taken} created_at updated_at")
    to.pass_over(chat, "uuid name created_at updated_at chat_messages")


def _text(attachment: dict[str, Any]) -> str | None:
    text = attachment.get("extracted_content")
    return f"[{attachment.get('file_name') or 'Pasted text'}]\n{text}" if text else None


def read_open_webui(export: dict[str, Any], to: Transcript) -> None:
    chat = export["chat"]
    to.name, to.title = export.get("id"), export.get("title") or chat.get("title")
    history, to.at = chat["history"], export.get("created_at")
    for message in _branch(history["messages"], history.get("currentId"), "parentId", to):
        to.at = message.get("timestamp") or to.at
        files = [{"type": "file", "url": each.get("url")} for each in message.get("files") or ()]
        to.say(message["role"], [*filter(None, [message["content"]]), *files])
        to.pass_over(message, "id parentId childrenIds role content timestamp files")
    to.pass_over(export, "id title chat created_at updated_at")
    to.pass_over(chat, "id title history messages timestamp")


def read_librechat(chat: dict[str, Any], to: Transcript) -> None:
    to.name, to.title = chat["conversationId"], chat.get("title")
    messages, stack = [], list(reversed(chat.get("messagesTree") or chat["messages"]))
    while stack:  # A recursive export nests each message in its parent.
        messages.append(stack.pop())
        stack += reversed(messages[-1].get("children") or ())
    for message in _listed_branch(messages, "messageId", "parentMessageId", to):
        to.at = message.get("createdAt") or to.at
        role = "user" if message["isCreatedByUser"] else "assistant"
        files = [{"type": "file"} for _ in message.get("files") or ()]
        if files or not message.get("content"):
            to.say(role, [*filter(None, [message.get("text")]), *files])
        for block in message.get("content") or ():
            match block:
                case {"think": str(text)}:
                    to.think(text)
                case {"tool_call": {"name": name} as call}:
                    to.call(call.get("id"), name, call.get("args"))
                    to.answer(call.get("id"), name, call.get("output"))
                case {"text": str(text)} | {"text": {"value": str(text)}}:
                    to.say(role, text)
                case _:
                    to.left_out.add(Why.KIND, block["type"])
        taken = "messageId parentMessageId conversationId children isCreatedByUser"
        to.pass_over(message, f"{taken} createdAt text content files")
    to.pass_over(chat, "conversationId title messages messagesTree branches recursive")
