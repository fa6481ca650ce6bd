"""How many tokens a prompt may have, and how they are counted."""

import json
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass

from runtime.errors import InvalidInputError
from runtime.memory.speakers import quote_author
from runtime.validation import check_count, utf8_size
from runtime.values.messages import PromptMessage
from runtime.values.model import ToolSpec

# The tokens that a chat template puts around a message or a tool.
_TEMPLATE_TOKENS = 8


def estimate_tokens(text: str) -> int:
    """A third of a token for each character, and one for each further byte of UTF-8.

    That is 2.3 for a Chinese character, where the common tokenizers take 0.6 to 2.
    """
    return (len(text) + 2) // 3 + utf8_size(text) - len(text)


@dataclass(frozen=True, slots=True)
class TokenBudget:
    """Keep the prompt and the reply within `max_tokens`, the model's context size.

    `reply_tokens` is set aside for the reply. It defaults to the model's own cap, or else to a
    quarter of the budget and at most 4,096.
    """

    max_tokens: int
    _: KW_ONLY
    reply_tokens: int | None = None
    count: Callable[[str], int] = estimate_tokens

    def __post_init__(self) -> None:
        check_count("max_tokens", self.max_tokens or 0, 1)
        check_count("reply_tokens", self.reply_tokens)
        if (self.reply_tokens or 0) >= self.max_tokens:
            raise InvalidInputError("reply_tokens must be less than max_tokens, which includes it.")
        if not callable(self.count) or not isinstance(self.count("a"), int):
            raise InvalidInputError("count must be a function from a text to its number of tokens.")


def prompt_tokens(budget: TokenBudget, model_cap: int | None) -> int:
    if budget.reply_tokens is not None:
        return budget.max_tokens - budget.reply_tokens
    return budget.max_tokens - (model_cap or min(budget.max_tokens // 4, 4096))


class TokenCounter:
    """Counts for one turn. A user's tokenizer can be slow, so no text is counted twice."""

    def __init__(self, count: Callable[[str], int]) -> None:
        self._count = count
        self._known = {"": 0}

    def text(self, text: str) -> int:
        if (tokens := self._known.get(text)) is None:
            tokens = self._known[text] = self._count(text)
        return tokens

    def messages(self, messages: Iterable[PromptMessage]) -> int:
        total = 0
        for message in messages:
            total += _TEMPLATE_TOKENS + self.text(message.text)
            for call in message.tool_calls:
                total += _TEMPLATE_TOKENS + self.text(call.name) + self.text(call.arguments)
            if message.author:  # Its label, and the indentation of its lines.
                total += self.text(quote_author(message.author)) + 1 + message.text.count("\n")
            if message.parts:
                total += sum(ref.tokens for ref in message.attachments)
            if message.opaque:  # Only then is reasoning sent back.
                total += self.text(message.reasoning)
        return total

    def heading(self, system: Iterable[str | None], tools: Iterable[ToolSpec]) -> int:
        specs = (
            json.dumps([tool.name, tool.description, dict(tool.parameters)], ensure_ascii=False)
            for tool in tools
        )
        texts = (*filter(None, system), *specs)
        return _TEMPLATE_TOKENS + sum(_TEMPLATE_TOKENS + self.text(text) for text in texts)
