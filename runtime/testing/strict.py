"""The rules by which strict providers refuse a prompt."""

import json

from runtime.values.messages import Role
from runtime.values.model import Prompt


def prompt_faults(prompt: Prompt) -> list[str]:
    """Return each reason for a strict provider to refuse `prompt`. A sound one has none."""
    faults = [] if prompt.messages else ["There are no messages."]
    awaited: list[str] = []
    previous = None
    for index, message in enumerate(prompt.messages):
        here = f"Message {index}"
        if message.role == Role.TOOL:
            if message.tool_call_id in awaited:
                awaited.remove(message.tool_call_id)
            else:
                faults.append(f"{here} is a result with no call.")
        else:
            faults += [f"Call {call_id!r} has no result." for call_id in awaited]
            awaited = [call.id for call in message.tool_calls]
            if message.role == Role.SYSTEM and index:
                faults.append(f"{here} is a system message, which must be first.")
            elif message.role == previous:
                faults.append(f"{here} is the second {message.role} message in a row.")
        if not message.text.strip() and not message.tool_calls:
            faults.append(f"{here} is blank.")
        faults += [
            f"The arguments of call {call.id!r} are not a JSON object."
            for call in message.tool_calls
            if not is_json_object(call.arguments)
        ]
        previous = message.role
    return faults + [f"Call {call_id!r} has no result." for call_id in awaited]


def is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
