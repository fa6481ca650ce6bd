"""A function that a model may call."""

import inspect
import logging
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
from pydantic import ValidationError
from pydantic_core import to_json

from runtime.agent.signatures import ToolContext, parameters_of
from runtime.concurrency.cancellation import contain_cancellation
from runtime.errors import InvalidInputError
from runtime.validation import check_count, describe, mend_surrogates
from runtime.values.messages import PromptMessage, Role, ToolCall
from runtime.values.model import ToolSpec

logger = logging.getLogger("runtime")

# What every provider accepts.
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class ToolError(Exception):
    """Raise it in a tool to tell the model what went wrong. Other errors' texts are kept back."""


def error_result(call: ToolCall, text: str) -> PromptMessage:
    return PromptMessage(Role.TOOL, text, tool_call_id=call.id, is_error=True)


def _to_text(value: object) -> str:
    try:
        return value if isinstance(value, str) else to_json(value, inf_nan_mode="null").decode()
    except ValueError:
        logger.exception("A tool's result is neither text nor JSON")
        raise ToolError("The tool ran, but its result could not be read.") from None


class Tool:
    """A plain function with options. Without options, give the `Agent` the function itself."""

    __slots__ = ("_function", "_is_async", "_max_result_chars", "_parameters", "_spec", "_timeout")

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        timeout: float = 60.0,
        max_result_chars: int = 20_000,
    ) -> None:
        if not callable(function):
            raise InvalidInputError(f"A tool must be a function, not {type(function).__name__}.")
        inner = function.func if isinstance(function, partial) else function
        name = getattr(inner, "__name__", type(inner).__name__) if name is None else name
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InvalidInputError(
                f"{name!r} cannot name a tool. Pass Tool(function, name=...), "
                "with up to 64 ASCII letters, digits, '_' and '-'."
            )
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise InvalidInputError("A tool's timeout must be a positive number of seconds.")
        check_count("max_result_chars", max_result_chars or 0, 1)
        self._function = function
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(inner).__call__)))
        self._parameters = parameters_of(function, name)
        self._spec = ToolSpec(
            name, description or self._parameters.description, self._parameters.schema
        )
        self._timeout = timeout
        self._max_result_chars = max_result_chars

    def __repr__(self) -> str:
        return f"<Tool {self._spec.name}>"

    async def _run(
        self, call: ToolCall, context: ToolContext, threads: anyio.CapacityLimiter
    ) -> PromptMessage:
        """Whatever goes wrong becomes an error result."""
        try:
            with anyio.move_on_after(self._timeout), contain_cancellation():
                value = await self._invoke(self._bind(call, context), threads)
                return PromptMessage(Role.TOOL, self._fit(_to_text(value)), tool_call_id=call.id)
        except ToolError as error:
            return error_result(call, self._fit(str(error)))
        except (Exception, SystemExit):
            logger.exception("The tool %s failed in %r", call.name, context.key)
            return error_result(call, "The tool failed. It may or may not have taken effect.")
        return error_result(
            call, f"The tool timed out after {self._timeout:g} s. It may still take effect."
        )

    def _bind(self, call: ToolCall, context: ToolContext) -> dict[str, Any]:
        try:
            return self._parameters.bind(call.arguments, context)
        except ValidationError as error:
            raise ToolError(f"Invalid arguments, so nothing ran: {describe(error)}.") from None

    async def _invoke(self, arguments: dict[str, Any], threads: anyio.CapacityLimiter) -> Any:
        bound = partial(self._function, **arguments)
        if self._is_async:
            return await bound()
        value = await anyio.to_thread.run_sync(bound, abandon_on_cancel=True, limiter=threads)
        # A sync decorator can hide an async function.
        return await value if inspect.isawaitable(value) else value

    def _fit(self, text: str) -> str:
        if len(text) > self._max_result_chars:
            cut = len(text) - self._max_result_chars
            text = f"{text[: self._max_result_chars]}\n[{cut} more characters were cut off.]"
        # Some providers refuse blank text.
        return mend_surrogates(text) if text.strip() else "(no output)"
