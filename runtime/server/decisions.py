"""The routes by which a session's user decides on the calls that a turn waits for."""

import json
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import AfterValidator

from runtime import ClosedError, Turn
from runtime.server.caller import Admitted, Caller, WithOptions
from runtime.server.sessions import SESSION
from runtime.server.views import AnyTurnView, Body, view_of


class CallChoice(Body):
    """`id` is that of a pending call."""

    id: str


class Denial(CallChoice):
    reason: str = ""


def _check_json(value: Any) -> Any:
    """Stop at the first fault. pydantic's `JsonValue` would describe every NaN in the body."""
    try:
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        raise ValueError("its numbers must be finite, and its nesting not too deep") from None
    return value


class CallAnswer(CallChoice):
    result: Annotated[Any, AfterValidator(_check_json)]
    is_error: bool = False


async def approve_call(
    caller: Admitted, conversation: str, number: int, body: CallChoice
) -> AnyTurnView:
    """Let a call run, if it is the user's to decide."""
    return await _decide(
        caller,
        conversation,
        number,
        lambda turn: turn.approve(body.id, context=caller.context, as_user=True),
    )


async def deny_call(caller: Admitted, conversation: str, number: int, body: Denial) -> AnyTurnView:
    """Refuse a call that is the user's to decide or run. The model is told the reason."""
    return await _decide(
        caller,
        conversation,
        number,
        lambda turn: turn.deny(body.id, body.reason, context=caller.context, as_user=True),
    )


async def answer_call(
    caller: Admitted, conversation: str, number: int, body: CallAnswer
) -> AnyTurnView:
    """Give the result of a call that the client ran."""

    async def answer(turn: Turn) -> None:
        await turn.answer(
            body.id, body.result, is_error=body.is_error, context=caller.context, as_user=True
        )

    return await _decide(caller, conversation, number, answer)


async def _decide(
    caller: Caller,
    conversation: str,
    number: int,
    decide: Callable[[Turn], Awaitable[None]],
) -> AnyTurnView:
    service, session = caller.service, caller.session(conversation)
    turn = await session.turn(number)
    if not service.ready:
        raise ClosedError  # The last decision would start a run here.
    await decide(turn)
    return await view_of(turn, service.reveal)


def add_routes(router: APIRouter, with_options: WithOptions) -> None:
    turn = f"{SESSION}/turns/{{number}}"
    router.post(f"{turn}/approve", dependencies=with_options)(approve_call)
    router.post(f"{turn}/deny", dependencies=with_options)(deny_call)
    router.post(f"{turn}/answer", dependencies=with_options)(answer_call)
