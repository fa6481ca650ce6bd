"""Tell observers of operations and calls, so that none can fail the work that it watches.

Work often ends in another task than the one that began it: a turn outlives its caller, and a
framework leaves a slot in a callback. So each `Watch` has a copy of the context variables, in which
its observers are entered, told and left.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from typing import Any, Generic, TypeVar

from runtime.errors import InvalidInputError
from runtime.values.charges import Payer
from runtime.values.keys import SessionKey
from runtime.values.messages import NO_USAGE, ToolCall, Usage
from runtime.values.model import Completion, EmptyReplyError
from runtime.values.observing import Call, CallOutcome, Observer, Operation, Outcome

logger = logging.getLogger("runtime")

_Outcome = TypeVar("_Outcome")
_UNSET = object()
_NOTHING = nullcontext()

# The watch that `Observers.announce` began, until a turn or a stateless call takes it.
_announced: ContextVar[tuple["Observers", list["Watch[Outcome]"]] | None] = ContextVar(
    "runtime.announced_operation", default=None
)


class Watch(Generic[_Outcome]):
    """The observations of one operation or call. They begin when it is built."""

    __slots__ = ("_context", "_has_text", "_observations", "_stack", "_variables")

    def __init__(
        self, observers: Sequence[Callable[[Any], AbstractContextManager[Any]]], subject: object
    ) -> None:
        before = copy_context()
        self._context = before.copy()
        self._stack = ExitStack()
        self._observations: list[Any] = []
        self._has_text = False
        for observer in observers:
            self._run(self._enter, observer, subject)
        self._variables = [
            (variable, value)
            for variable, value in self._context.items()
            if before.get(variable, _UNSET) is not value
        ]

    def _enter(self, observer: Callable[[Any], AbstractContextManager[Any]], subject: Any) -> None:
        self._observations.append(self._stack.enter_context(observer(subject)))

    def _run(self, function: Callable[..., object], *args: object) -> None:
        try:
            self._context.run(function, *args)
        except Exception:
            logger.exception("An observer failed. The operation goes on.")

    @contextmanager
    def current(self) -> Iterator[None]:
        """Give this task the context variables that the observers set, such as the current span."""
        tokens = [variable.set(value) for variable, value in self._variables]
        try:
            yield
        finally:
            for token in tokens:
                token.var.reset(token)

    def first_text(self) -> None:
        if not self._has_text:
            self._has_text = True
            for observation in self._observations:
                self._run(lambda each: each.first_text(), observation)

    def end(self, outcome: _Outcome) -> None:
        """Only the first call counts. No exception is thrown into an observer."""
        observations, self._observations = self._observations, []
        for observation in observations:
            self._run(lambda each: each.end(outcome), observation)
        self._run(self._stack.close)


class Observers:
    """A runtime's observers. It is false if there are none."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        if not (isinstance(observers, Sequence) and all(map(callable, observers))):
            raise InvalidInputError("observers must be a list of functions, such as [Metrics()].")
        self._of_operations = tuple(observers)
        methods = (getattr(each, "observe_call", None) for each in observers)
        self._of_calls: tuple[Any, ...] = tuple(filter(callable, methods))

    def __bool__(self) -> bool:
        return bool(self._of_operations)

    def watch(self, operation: Operation) -> Watch[Outcome]:
        return Watch(self._of_operations, operation)

    def watch_model_call(self, payer: Payer, model: str) -> Watch[CallOutcome] | None:
        if not self._of_calls:
            return None
        tenant, user, purpose, *_ = payer
        call = Call(kind="model", name=model, tenant=tenant, user=user, purpose=purpose.value)
        return Watch(self._of_calls, call)

    def watch_tool_call(self, key: SessionKey, asked: ToolCall) -> Watch[CallOutcome] | None:
        if not self._of_calls:
            return None
        call = Call(
            kind="tool",
            name=asked.name,
            tenant=key.tenant,
            user=key.user,
            id=asked.id,
            arguments=asked.arguments,
        )
        return Watch(self._of_calls, call)

    @contextmanager
    def announce(self, operation: Operation) -> Iterator[None]:
        """Begin to watch now. Unless work that begins inside takes the watch, it was refused."""
        if not self:
            yield
            return
        untaken = [self.watch(operation)]
        token, refusal = _announced.set((self, untaken)), None
        try:
            yield
        except Exception as error:
            refusal = error
            raise
        finally:
            _announced.reset(token)
            if untaken:
                untaken.pop().end(Outcome(None, error=refusal))

    def admitting(
        self, describe: Callable[[], Operation]
    ) -> AbstractContextManager[Watch[Outcome] | None]:
        """Give the watch of work that is about to begin. An exception is its refusal."""
        return self._admitting(describe) if self._of_operations else _NOTHING

    @contextmanager
    def _admitting(self, describe: Callable[[], Operation]) -> Iterator[Watch[Outcome]]:
        owner, untaken = _announced.get() or (None, [])
        watch = untaken.pop() if owner is self and untaken else self.watch(describe())
        try:
            yield watch
        except BaseException as error:
            watch.end(Outcome(None, error=error if isinstance(error, Exception) else None))
            raise


def within(watch: Watch[Any] | None) -> AbstractContextManager[None]:
    return _NOTHING if watch is None else watch.current()


def call_outcome(result: Completion | BaseException | None, usage: Usage = NO_USAGE) -> CallOutcome:
    """`result` is None for a handler's own call that ended well, with `usage` as it reported."""
    if isinstance(result, EmptyReplyError):  # The call itself went well, and the caller decides.
        result = result.completion
    if isinstance(result, Completion):
        return CallOutcome("completed", None, result.usage, result.finish_reason)
    if isinstance(result, Exception):
        return CallOutcome("failed", result, usage)
    return CallOutcome("completed" if result is None else "cancelled", None, usage)
