"""What an attempt at a model call has cost, whether or not its server said so.

The estimates of budgets and rate limits err on the high side, since those must not be passed. These
go on a bill, so they aim at the middle.
"""

import json
from collections.abc import Callable
from math import ceil

from runtime.errors import ErrorKind, ModelError
from runtime.validation import utf8_size
from runtime.values.charges import Figures
from runtime.values.messages import PromptMessage, Usage
from runtime.values.model import Completion, EmptyReplyError, Prompt

# Of English prose.
BYTES_PER_TOKEN = 4.5
# What a chat template puts around a message.
_TEMPLATE_TOKENS = 5
_MAX_TOKENS = 2**31
# After these the server may well have read the prompt, unless it answered with an error status.
_BROKE_OFF = (ErrorKind.TIMEOUT, ErrorKind.INCOMPLETE)


def cost_of(
    outcome: Completion | BaseException, received: int, estimate_input: Callable[[], int]
) -> Figures:
    """`received` is how many bytes of text and reasoning had come. A refused call costs nothing."""
    if isinstance(outcome, EmptyReplyError):
        outcome = getattr(outcome, "completion", outcome)
    if isinstance(outcome, Completion):
        if is_reported(usage := outcome.usage):
            return Figures(1, usage.input_tokens, usage.output_tokens, usage.cached_tokens)
        received += _size_of_calls(outcome.message)
    elif not received and was_refused(outcome):
        return Figures(1)
    return estimated(estimate_input(), received)


def estimated(input_tokens: int, received: int) -> Figures:
    output_tokens = _to_tokens(received)
    return Figures(1, input_tokens, output_tokens, 0, input_tokens, output_tokens)


def is_reported(usage: Usage) -> bool:
    """Whether it has tokens, and makes sense. A custom model can return anything."""
    return (
        type(usage.input_tokens) is type(usage.output_tokens) is type(usage.cached_tokens) is int
        and 0 < usage.input_tokens | usage.output_tokens < _MAX_TOKENS
        and 0 <= usage.cached_tokens < _MAX_TOKENS
    )


def was_refused(error: BaseException) -> bool:
    """Whether a call that failed before any output is unlikely to be billed. A cancelled one is."""
    if isinstance(error, ModelError):
        return error.kind not in _BROKE_OFF or (error.status or 0) >= 400
    return isinstance(error, Exception)


def prompt_tokens(prompt: Prompt) -> int:
    size = tokens = 0
    for message in prompt.messages:
        size += utf8_size(message.text) + _size_of_calls(message)
        tokens += _TEMPLATE_TOKENS + sum(ref.tokens for ref in message.attachments)
    for tool in prompt.tools:
        size += len(json.dumps([tool.name, tool.description, tool.parameters], default=dict))
    return tokens + _to_tokens(size)


def _size_of_calls(message: PromptMessage) -> int:
    return sum(len(call.name) + utf8_size(call.arguments) for call in message.tool_calls)


def _to_tokens(size: int) -> int:
    return ceil(size / BYTES_PER_TOKEN)
