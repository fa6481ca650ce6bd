"""Put a prompt together in the shape that the strictest providers accept."""

from collections.abc import Iterable
from dataclasses import replace

from runtime.memory.cleaning import is_blank
from runtime.values.messages import PromptMessage, Role


def arrange(
    system: Iterable[str | None], messages: Iterable[PromptMessage]
) -> tuple[PromptMessage, ...]:
    """Put one system message first, and merge neighbours of one role."""
    heading = "\n\n".join(part for part in system if part and not is_blank(part))
    arranged = [PromptMessage(Role.SYSTEM, heading)] if heading else []
    for message in messages:
        if arranged and arranged[-1].role is message.role and message.role is not Role.TOOL:
            text = "\n\n".join(filter(None, (arranged[-1].text, message.text)))
            arranged[-1] = replace(message, text=text)
        else:
            arranged.append(message)
    return tuple(arranged)
