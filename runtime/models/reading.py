"""What every provider's reader does: gather a reply, and judge whether it is whole."""

from typing import Any

from runtime.errors import ErrorKind, ModelError
from runtime.models.calls import Calls, MalformedError
from runtime.models.draft import Draft
from runtime.models.route import Route
from runtime.values.messages import PromptMessage, Role
from runtime.values.model import Sink

_CAPPED_FINISHES = ("length", "model_length", "max_tokens")
_MAX_TOKEN_COUNT = 2**31


class Reading:
    """`author` marks what only the same model may be sent again."""

    def __init__(self, sink: Sink, route: Route, author: str) -> None:
        self.is_whole = False
        self.is_over = False
        self._route = route
        self._author = author
        self._draft = Draft(sink)
        self._calls = Calls(self._draft.allowance)
        self._finish_reason = ""

    def _conclude(self) -> tuple[PromptMessage, dict[str, Any]]:
        """Return the message and its calls' `extra_content`, and settle the finish reason."""
        if not self.is_whole:
            raise self._failure("ended its answer before the reply was finished")
        is_capped = self._finish_reason in _CAPPED_FINISHES
        if is_capped:
            self._calls.drop_unfinished(empty_too=True)
        elif not self._finish_reason and self._calls.drop_unfinished(empty_too=False):
            raise self._failure("ended its answer in the middle of a tool call")
        try:
            calls, extras = self._calls.finish()
        except MalformedError:
            raise self._failure("sent a tool call with no name") from None
        reasoning, text = self._draft.reasoning.finish(), self._draft.text.finish()
        if not calls and not text.strip():
            if is_capped:
                raise self._failure("hit the output cap before any reply. Raise max_tokens", False)
            raise self._failure("sent an empty reply")
        self._finish_reason = self._finish_reason or ("tool_calls" if calls else "stop")
        return PromptMessage(Role.ASSISTANT, text, calls, reasoning=reasoning), extras

    def _failure(self, what: str, retryable: bool = True) -> ModelError:
        message = f"{self._route.base_url} {what}."
        return ModelError(message, kind=ErrorKind.INCOMPLETE, retryable=retryable)


def token_count(counts: Any, name: str) -> int:
    """A wrong count is not worth a good reply."""
    count = counts.get(name) if isinstance(counts, dict) else None
    return int(count) if isinstance(count, int | float) and 0 <= count < _MAX_TOKEN_COUNT else 0
