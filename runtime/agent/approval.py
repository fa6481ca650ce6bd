"""When a tool's call must wait for a person."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from runtime.agent.signatures import ToolContext
from runtime.concurrency.cancellation import contain_cancellation
from runtime.errors import InvalidInputError
from runtime.validation import takes_arguments
from runtime.values.progress import OpenCall

logger = logging.getLogger("runtime")

DEFAULT_EXPIRY = timedelta(hours=24)
_LONGEST_EXPIRY = timedelta(days=3650)


class DecisionRequest(NamedTuple):
    """A call that a person must approve, or that the client must run and answer."""

    call: OpenCall
    kind: Literal["approval", "answer"]
    by: Literal["host", "user"]
    expires: timedelta
    # An answer is cut to this length, like any result of its tool.
    max_chars: int


def check_expiry(expires: timedelta) -> None:
    if not (isinstance(expires, timedelta) and timedelta() < expires <= _LONGEST_EXPIRY):
        raise InvalidInputError("expires must be a positive timedelta of ten years or less.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Approval:
    """Makes a tool's calls wait until someone approves or denies them.

    Args:
        by: With "host", only the host's own code can decide. With "user", the session's user can
            decide too, over HTTP.
        when: Says whether a call needs approval. It is given the call's validated arguments as a
            dict, and the `ToolContext` if it takes a second parameter. It can be async. If it
            fails, the call waits.
        expires: How long the turn waits before it is cancelled.
    """

    by: Literal["host", "user"] = "host"
    when: Callable[..., bool | Awaitable[bool]] | None = None
    expires: timedelta = DEFAULT_EXPIRY

    def __post_init__(self) -> None:
        if self.by not in ("host", "user"):
            raise InvalidInputError(f"by must be 'host' or 'user', not {self.by!r:.40}.")
        if self.when is not None and not (
            takes_arguments(self.when, 1) or takes_arguments(self.when, 2)
        ):
            raise InvalidInputError(
                "when must be a function of a call's arguments: when(arguments), "
                "or when(arguments, ctx)."
            )
        check_expiry(self.expires)


async def needs_approval(
    approval: Approval, arguments: Mapping[str, Any], context: ToolContext
) -> bool:
    if (when := approval.when) is None:
        return True
    try:
        with contain_cancellation():
            answer = when(arguments) if takes_arguments(when, 1) else when(arguments, context)
            # Only a clear no lets the call through. A function that forgets to return gives None.
            answer = await answer if inspect.isawaitable(answer) else answer
            return answer is None or bool(answer)
    except Exception:
        logger.exception("An approval's `when` failed in %r, so the call waits", context.key)
        return True
