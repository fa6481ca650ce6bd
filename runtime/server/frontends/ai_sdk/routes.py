"""The routes that `useChat` calls, and those for its history and for stopping."""

from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import BaseModel

from runtime import ConflictError
from runtime.server.caller import Admitted, Caller, UntilSent, WithOptions
from runtime.server.errors import FieldError
from runtime.server.frontends.ai_sdk.encoder import Encoder
from runtime.server.frontends.ai_sdk.history import UiMessage, ui_messages
from runtime.server.frontends.ai_sdk.request import ChatPost
from runtime.server.frontends.following import encoded
from runtime.server.frontends.intents import Answering, Thread, files_url
from runtime.server.sessions import MAX_PAGE, next_before
from runtime.server.streaming import EventStream, frame, media

_ROOT = "/api/v1/ai-sdk"
_Version = Annotated[
    int,
    Header(
        alias="X-AI-SDK-Version",
        ge=6,
        description="With 7, a reply that is begun again is corrected within its stream.",
    ),
]


class UiMessagePage(BaseModel):
    messages: list[UiMessage]
    next_before: int | None


async def send_ui_message(
    caller: Admitted, stack: UntilSent, body: ChatPost, version: _Version = 6
) -> Response:
    """Submit, edit, regenerate or decide, and stream the reply. A disconnect cancels nothing."""
    tools = body.declared_tools() if caller.service.client_tools else ()
    thread = Thread(caller, "ai-sdk", body.id, tools)
    return _stream(caller, stack, thread, await _act(thread, body), version)


async def _act(thread: Thread, body: ChatPost) -> Answering:
    message, where = body.subject()
    regenerates = body.trigger == "regenerate-message"
    if message.role == "assistant":
        if regenerates:
            raise FieldError(f"{where}.role", "To regenerate, end with the user's message.")
        decisions = message.decisions(where)
        answering = await thread.decide(await thread.reply(message.id), decisions)
        if answering.seen is None:
            raise ConflictError("The reply did not wait for any of these approvals or results.")
        return answering
    question = await thread.question(message.id, *message.content(where))
    if regenerates:
        return await thread.regenerate(question)
    return await (thread.edit if body.message_id == message.id else thread.submit)(question)


async def resume_ui_stream(
    caller: Admitted,
    stack: UntilSent,
    conversation: str,
    ended: Annotated[bool, Query(description="If no turn is open, replay the last.")] = False,
    version: _Version = 6,
) -> Response:
    """Stream the open turn's reply from its start."""
    thread = Thread(caller, "ai-sdk", conversation)
    if (answering := await thread.latest(ended=ended)) is None:
        return Response(status_code=204, headers={"Cache-Control": "no-store"})
    return _stream(caller, stack, thread, answering, version)


async def stop_ui_stream(caller: Admitted, conversation: str) -> None:
    """Cancel the open turns, and answer once they have ended."""
    await Thread(caller, "ai-sdk", conversation).stop()


async def list_ui_messages(
    caller: Admitted,
    request: Request,
    conversation: str,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 50,
    before: Annotated[int | None, Query(ge=1)] = None,
) -> UiMessagePage:
    """The messages, oldest first, of the last `limit` turns before turn `before`."""
    session = caller.session(conversation)
    stored = await session.history(limit, before)
    files = files_url(str(request.url).partition(f"{_ROOT}/")[0], conversation)
    return UiMessagePage(
        messages=await ui_messages(session, stored, caller.service.reveal, files),
        next_before=next_before(stored, limit),
    )


def _stream(
    caller: Caller, stack: AsyncExitStack, thread: Thread, answering: Answering, version: int
) -> Response:
    service = caller.service

    async def frames() -> AsyncGenerator[bytes]:
        encoder = Encoder(service.reveal, seen=answering.seen, version=version)
        yield frame(encoder.start(answering.reply_id, answering.turn.number))
        async with aclosing(encoded(service, thread.session.key, answering.turn, encoder)) as rest:
            async for each in rest:
                yield each
        yield b"data: [DONE]\n\n"

    stack.enter_context(service.streaming())
    response = EventStream(frames(), service.grace)
    response.headers["x-vercel-ai-ui-message-stream"] = "v1"
    return response


def add_routes(router: APIRouter, with_options: WithOptions) -> None:
    chat, events = f"{_ROOT}/{{conversation:session_name}}", media("text/event-stream")
    router.post(_ROOT, response_class=Response, responses={200: events}, dependencies=with_options)(
        send_ui_message
    )
    router.get(
        f"{chat}/stream",
        response_class=Response,
        responses={200: events, 204: {"description": "No turn is open."}},
    )(resume_ui_stream)
    router.post(f"{chat}/stop", status_code=204)(stop_ui_stream)
    router.get(f"{chat}/messages")(list_ui_messages)
