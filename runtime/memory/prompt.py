"""Put a prompt together in the shape that the strictest providers accept."""

from collections.abc import Iterable

from runtime.values.messages import PromptMessage, Role, is_blank, mend_rounds, merge


def arrange(
    system: Iterable[str | None], messages: Iterable[PromptMessage]
) -> tuple[PromptMessage, ...]:
    """Put one system message first, merge neighbours of one role, and mend tool rounds."""
    heading = "\n\n".join(part for part in system if part and not is_blank(part))
    arranged = [PromptMessage(Role.SYSTEM, heading)] if heading else []
    # Each run is merged once. Merging pair by pair would copy its text again for every message.
    runs: dict[int, list[PromptMessage]] = {}
    for message in mend_rounds(messages):
        if arranged and arranged[-1].role is message.role and message.role is not Role.TOOL:
            runs.setdefault(len(arranged) - 1, [arranged[-1]]).append(message)
        else:
            arranged.append(message)
    for index, run in runs.items():
        arranged[index] = merge(run)
    return tuple(arranged)
