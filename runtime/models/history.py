"""Rewrite earlier tool calls so that a provider accepts them, even if another model made them.

How a message is rewritten depends only on the messages before it. So the start of a growing prompt
stays the same, and the provider's prompt cache still matches it.
"""

import hashlib
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from runtime.models.wire import is_object
from runtime.values.messages import PromptMessage, Role, ToolCall, mend_rounds, plain_text

_NO_OUTPUT = "(no output)"


def portable(
    messages: Iterable[PromptMessage], id_form: re.Pattern[str]
) -> Iterator[PromptMessage]:
    """Give each call an id of its own in `id_form` and valid arguments, and each result a text.

    Rounds are mended here too, for a prompt that a host has put together itself.
    """
    used: set[str] = set()
    awaited: dict[str | None, deque[str]] = {}
    for message in mend_rounds(messages):
        if message.tool_calls:
            awaited, calls = {}, []
            for call in message.tool_calls:
                id_ = call.id
                while id_ in used or not id_form.fullmatch(id_):
                    # Nine letters or digits suit every provider.
                    id_ = hashlib.sha256(ascii((id_, len(used))).encode()).hexdigest()[:9]
                used.add(id_)
                awaited.setdefault(call.id, deque()).append(id_)
                # Servers parse replayed arguments, and would refuse every later turn for one.
                arguments = call.arguments if is_object(call.arguments) else "{}"
                calls.append(ToolCall(id_, call.name, arguments))
            is_same = tuple(calls) == message.tool_calls
            yield message if is_same else replace(message, tool_calls=tuple(calls))
        elif message.role == Role.TOOL:
            ids = awaited.get(message.tool_call_id)
            text = message.text if message.text.strip() else _instead_of_text(message)
            call_id = ids.popleft() if ids else message.tool_call_id
            is_same = (text, call_id) == (message.text, message.tool_call_id)
            yield message if is_same else replace(message, text=text, tool_call_id=call_id)
        else:
            yield message


def _instead_of_text(result: PromptMessage) -> str:
    return plain_text(result) if result.attachments else _NO_OUTPUT
