"""A function that a model may call."""

import inspect
import logging
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import anyio
from pydantic import ValidationError

from runtime.agent.approval import (
    DEFAULT_EXPIRY,
    Approval,
    DecisionRequest,
    check_expiry,
    needs_approval,
)
from runtime.agent.results import lift_attachments, result_text
from runtime.agent.signatures import Parameters, ToolContext, parameters_of, schema_parameters
from runtime.agent.threads import ToolThread
from runtime.concurrency.cancellation import contain_cancellation
from runtime.errors import InvalidInputError
from runtime.validation import check_count, describe, mend_surrogates
from runtime.values.attachments import Attachment
from runtime.values.messages import PromptMessage, Role, ToolCall
from runtime.values.model import ToolSpec
from runtime.values.progress import OpenCall

logger = logging.getLogger("runtime")

# What every provider accepts.
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class ToolError(Exception):
    """Raise it in a tool to tell the model what went wrong. Other errors' texts are kept back."""


class ToolResult(NamedTuple):
    message: PromptMessage
    attachments: tuple[Attachment, ...] = ()


def error_result(call: ToolCall, text: str) -> PromptMessage:
    return PromptMessage(Role.TOOL, text, tool_call_id=call.id, is_error=True)


def fit_result(text: str, max_chars: int) -> str:
    if len(text) > max_chars:
        text = f"{text[:max_chars]}\n[{len(text) - max_chars} more characters were cut off.]"
    # Some providers refuse blank text.
    return mend_surrogates(text) if text.strip() else "(no output)"


def _to_text(value: object) -> str:
    if (text := result_text(value)) is None:
        logger.error("A tool returned a %s, which has no text or JSON", type(value).__name__)
        raise ToolError("The tool ran, but its result could not be read.")
    return text


def _take_attachments(value: object) -> tuple[object, tuple[Attachment, ...]]:
    """Split a tool's result into what becomes its text, and its attachments."""
    lifted, attachments = lift_attachments(value)
    if not (isinstance(value, list | tuple) and any(isinstance(v, Attachment) for v in value)):
        return lifted, attachments
    rest = [new for old, new in zip(value, lifted, strict=True) if not isinstance(old, Attachment)]
    text = "\n".join(map(_to_text, rest))
    # Some providers take only text as a result, and get the files in a message after it.
    return text or " ".join(each.ref.placeholder for each in attachments), attachments


def to_result(call_id: str, value: object, max_chars: int, is_error: bool = False) -> ToolResult:
    try:
        value, attachments = _take_attachments(value)
        text = _to_text(value)
    except ToolError as error:
        text, attachments, is_error = str(error), (), True
    text = fit_result(text, max_chars)
    message = PromptMessage(Role.TOOL, text, tool_call_id=call_id, is_error=is_error)
    return ToolResult(message, attachments)


class Tool:
    """A function with options. Without options, give the `Agent` the function itself.

    Args:
        function: A sync or async function. Its signature and docstring tell the model about it.
        name: By default, the function's name.
        description: By default, the function's docstring.
        timeout: The seconds that a call may take. A sync one may first wait as long for a thread.
        max_result_chars: A longer result is cut.
        repeatable: Whether a call that was cut short may run again, with the same `call_id`.
        approval: True or an `Approval` makes a call wait until someone has approved it.
    """

    __slots__ = (
        "_approval",
        "_function",
        "_is_async",
        "_max_result_chars",
        "_parameters",
        "_repeatable",
        "_spec",
        "_timeout",
    )

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        timeout: float = 60.0,
        max_result_chars: int = 20_000,
        repeatable: bool = False,
        approval: bool | Approval = False,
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
        if not isinstance(repeatable, bool):
            raise InvalidInputError("repeatable must be True or False.")
        if not isinstance(approval, bool | Approval):
            raise InvalidInputError("approval must be True, False or an Approval.")
        self._function = function
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(inner).__call__)))
        self._parameters = self._read_parameters(function, name)
        self._spec = ToolSpec(
            name, description or self._parameters.description, self._parameters.schema
        )
        self._timeout = timeout
        self._max_result_chars = max_result_chars
        self._repeatable = repeatable
        self._approval = Approval() if approval is True else approval or None

    @staticmethod
    def from_schema(
        name: str,
        description: str,
        parameters: Mapping[str, Any],
        *,
        call: Callable[[dict[str, Any], ToolContext], Any] | None = None,
        timeout: float = 60.0,
        max_result_chars: int = 20_000,
        repeatable: bool = False,
        approval: bool | Approval = False,
        expires: timedelta = DEFAULT_EXPIRY,
    ) -> "Tool":
        """Make a tool from the JSON Schema of its parameters.

        `call(arguments, ctx)` runs it, and can be async. The arguments are a JSON object, which
        is not checked against the schema. Without `call` the client runs the tool: the turn waits
        for `Turn.answer`, and is cancelled after `expires`. The other options are as for `Tool`.
        """
        if call is None and approval:
            raise InvalidInputError("A tool that the client runs takes no approval. Pass `call`.")
        check_expiry(expires)
        return _SchemaTool(
            call,
            schema_parameters(description, parameters),
            expires,
            name=name,
            timeout=timeout,
            max_result_chars=max_result_chars,
            repeatable=repeatable,
            approval=approval,
        )

    def _read_parameters(self, function: Callable[..., Any], name: str) -> Parameters:
        return parameters_of(function, name)

    @property
    def _may_wait(self) -> bool:
        return self._approval is not None

    async def _request_for(self, call: OpenCall, context: ToolContext) -> DecisionRequest | None:
        """What the call must wait for, if anything. Nobody is asked about invalid arguments."""
        approval = self._approval
        if approval is None or (arguments := self._valid_arguments(call.call)) is None:
            return None
        with anyio.move_on_after(self._timeout):
            if not await needs_approval(approval, arguments, context):
                return None
        limit = self._max_result_chars
        return DecisionRequest(call, "approval", approval.by, approval.expires, limit)

    def _valid_arguments(self, call: ToolCall) -> dict[str, Any] | None:
        try:
            return self._parameters.validate(call.arguments)
        except ValidationError:
            return None

    def __repr__(self) -> str:
        return f"<Tool {self._spec.name}>"

    async def _run(
        self, call: ToolCall, context: ToolContext, thread: ToolThread | None = None
    ) -> ToolResult | None:
        """Whatever goes wrong becomes an error result. Return None if `thread` never started."""
        try:
            with anyio.move_on_after(self._timeout), contain_cancellation():
                value = await self._invoke(self._bind(call, context), thread)
                return to_result(call.id, value, self._max_result_chars)
        except ToolError as error:
            text = fit_result(str(error), self._max_result_chars)
            return ToolResult(error_result(call, text))
        except (Exception, SystemExit):
            logger.exception("The tool %s failed in %r", call.name, context.key)
            text = "The tool failed. It may or may not have taken effect."
        else:
            text = f"The tool timed out after {self._timeout:g} s. It may still take effect."
        return (
            ToolResult(error_result(call, text)) if thread is None or thread.has_started else None
        )

    def _bind(self, call: ToolCall, context: ToolContext) -> Callable[[], Any]:
        try:
            arguments = self._parameters.validate(call.arguments)
        except ValidationError as error:
            raise ToolError(f"Invalid arguments, so nothing ran: {describe(error)}.") from None
        return self._with_arguments(arguments, context)

    def _with_arguments(self, arguments: dict[str, Any], context: ToolContext) -> Callable[[], Any]:
        contexts = dict.fromkeys(self._parameters.context_names, context)
        return partial(self._function, **arguments, **contexts)

    async def _invoke(self, bound: Callable[[], Any], thread: ToolThread | None) -> Any:
        if thread is None:
            return await bound()
        value = await thread.run(bound)
        # A sync decorator can hide an async function.
        return await value if inspect.isawaitable(value) else value


async def _run_by_client(arguments: dict[str, Any], context: ToolContext) -> None:
    # Only a call that was approved before its tool became the client's gets here.
    raise ToolError("This call was not run, because the client runs this tool.")


class _SchemaTool(Tool):
    """What `Tool.from_schema` makes."""

    __slots__ = ("_expires",)

    def __init__(
        self,
        call: Callable[..., Any] | None,
        parameters: Parameters,
        expires: timedelta,
        **options: Any,
    ) -> None:
        self._parameters = parameters
        self._expires = expires
        super().__init__(_run_by_client if call is None else call, **options)

    def _read_parameters(self, function: Callable[..., Any], name: str) -> Parameters:
        return self._parameters

    @property
    def _may_wait(self) -> bool:
        return self._function is _run_by_client or super()._may_wait

    async def _request_for(self, call: OpenCall, context: ToolContext) -> DecisionRequest | None:
        if self._function is _run_by_client and self._valid_arguments(call.call) is not None:
            return DecisionRequest(call, "answer", "user", self._expires, self._max_result_chars)
        return await super()._request_for(call, context)

    def _with_arguments(self, arguments: dict[str, Any], context: ToolContext) -> Callable[[], Any]:
        return partial(self._function, arguments, context)
