"""The rules by which strict providers refuse a prompt."""

import json

from runtime.values.messages import Role, is_empty
from runtime.values.model import Prompt


def prompt_faults(prompt: Prompt) -> list[str]:
    """List the reasons for which a strict provider would refuse `prompt`.

    It finds a prompt with no messages, a system message that is not first, two user or assistant
    messages in a row, a blank message, a tool call with no result, a result with no call, and
    arguments that are not a JSON object.

    Returns:
        One sentence for each fault. The list is empty if the prompt is valid.
    """
    faults = [] if prompt.messages else ["There are no messages."]
    unanswered: list[str] = []
    previous = None
    for index, message in enumerate(prompt.messages):
        here = f"Message {index}"
        if message.role == Role.TOOL:
            if message.tool_call_id in unanswered:
                unanswered.remove(message.tool_call_id)
            else:
                faults.append(f"{here} is a result with no call.")
        else:
            faults += [f"Call {call_id!r} has no result." for call_id in unanswered]
            unanswered = [call.id for call in message.tool_calls]
            if message.role == Role.SYSTEM and index:
                faults.append(f"{here} is a system message, which must be first.")
            elif message.role == previous:
                faults.append(f"{here} is the second {message.role} message in a row.")
        if is_empty(message):
            faults.append(f"{here} is blank.")
        faults += [
            f"The arguments of call {call.id!r} are not a JSON object."
            for call in message.tool_calls
            if not is_json_object(call.arguments)
        ]
        previous = message.role
    return faults + [f"Call {call_id!r} has no result." for call_id in unanswered]


def is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
