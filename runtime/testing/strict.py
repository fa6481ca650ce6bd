"""The rules by which strict providers refuse a prompt."""

import json
from urllib.parse import urlsplit

from runtime.models import AnthropicMessages, OpenAIChat, OpenAIResponses
from runtime.testing import anthropic_rules, openai_rules, responses_rules
from runtime.values.messages import Role, is_empty, portable_name
from runtime.values.model import Model, Prompt


def prompt_faults(prompt: Prompt, model: Model | None = None) -> list[str]:
    """List the reasons for which a strict provider would refuse `prompt`.

    It finds a prompt with no messages, a system message that is not first, two user or assistant
    messages in a row, a user message straight after a tool's result, a blank message, a tool call
    with no result, a result with no call, a tool's name that no provider allows, and arguments
    that are not a JSON object.

    Args:
        prompt: What a model is asked.
        model: With a built-in model, its request for `prompt` is also checked against its
            provider's own rules, such as that a call must come with its reasoning.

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
            elif (previous, message.role) == (Role.TOOL, Role.USER):
                faults.append(f"{here} is a user message straight after a tool's result.")
        if is_empty(message):
            faults.append(f"{here} is blank.")
        faults += [
            f"The arguments of call {call.id!r} are not a JSON object."
            for call in message.tool_calls
            if not is_json_object(call.arguments)
        ]
        faults += [
            f"The name of call {call.id!r} is not 1 to 64 letters, digits, _ or -."
            for call in message.tool_calls
            if call.name != portable_name(call.name)
        ]
        previous = message.role
    faults += [f"Call {call_id!r} has no result." for call_id in unanswered]
    return faults + _request_faults(prompt, model)


def _request_faults(prompt: Prompt, model: Model | None) -> list[str]:
    if not isinstance(model, OpenAIChat | OpenAIResponses | AnthropicMessages):
        return []
    body = json.loads(model.render(prompt))
    if isinstance(model, OpenAIResponses):
        return [*responses_rules.request_faults(body, body["input"])]
    if isinstance(model, AnthropicMessages):
        return [*anthropic_rules.request_faults(body, own_signatures=False)]
    return [*openai_rules.request_faults(body, urlsplit(model.endpoint.base_url).hostname or "")]


def is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
