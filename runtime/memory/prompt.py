"""Put a prompt together in the shape that the strictest providers accept."""

from collections.abc import Iterable

from runtime.values.messages import PromptMessage, Role, is_blank, merge


def arrange(
    system: Iterable[str | None], messages: Iterable[PromptMessage]
) -> tuple[PromptMessage, ...]:
    """Put one system message first, and merge neighbours of one role."""
    heading = "\n\n".join(part for part in system if part and not is_blank(part))
    arranged = [PromptMessage(Role.SYSTEM, heading)] if heading else []
    for message in messages:
        if arranged and arranged[-1].role is message.role and message.role is not Role.TOOL:
            arranged[-1] = merge(arranged[-1], message)
        else:
            arranged.append(message)
    return tuple(arranged)
