"""The route that `HttpAgent` calls, and one for stopping."""

from collections.abc import AsyncGenerator, Container, Sequence
from contextlib import aclosing, suppress

from fastapi import APIRouter, Request, Response

from runtime import ConflictError, Message, NotFoundError, Position, Session
from runtime.server.caller import Admitted, UntilSent, WithOptions
from runtime.server.frontends.ag_ui.encoder import Encoder, snapshot
from runtime.server.frontends.ag_ui.messages import Json, reply_messages, said
from runtime.server.frontends.ag_ui.request import RunPost
from runtime.server.frontends.following import encoded, so_far
from runtime.server.frontends.intents import (
    RECENT_TURNS,
    Answering,
    Choice,
    Result,
    Thread,
    files_url,
    reply_id,
    shown_id,
)
from runtime.server.frontends.replies import turns_of
from runtime.server.streaming import EventStream, frame, media

_ROOT = "/api/v1/ag-ui"


async def run_agent(
    caller: Admitted, stack: UntilSent, request: Request, body: RunPost
) -> Response:
    """Ask, decide or join, and stream the run. With no question, load the stored history.

    A disconnect cancels nothing.
    """
    service, run = caller.service, {"threadId": body.thread_id, "runId": body.run_id}
    tools = body.declared_tools() if service.client_tools else ()
    instructions = body.instructions() if service.client_instructions else None
    thread = Thread(caller, "ag-ui", body.thread_id, tools, instructions)
    answering: Answering | None
    seen: Position | None = Position()
    if (at := body.last_question()) is None:
        stored, reasoning_ids = await thread.session.history(RECENT_TURNS), []
        answering = await thread.last_open(stored)
        files = files_url(str(request.url).partition(_ROOT)[0], body.thread_id)
        earlier = await _history(thread.session, stored, answering, service.reveal, files)
    else:
        answering = await _act(thread, body, at)
        earlier, reasoning_ids = body.without_reply(at), body.reasoning_ids(at)
        seen = (answering.seen or seen) if body.has_reply(at) else None

    async def frames() -> AsyncGenerator[bytes]:
        yield frame({"type": "RUN_STARTED", **run, "protocolVersion": "1.0"})
        if answering is None:
            yield frame(snapshot(earlier))
            yield frame({"type": "RUN_FINISHED", **run, "outcome": {"type": "success"}})
            return
        encoder = Encoder(
            service.reveal, run, answering.reply_id, earlier, seen=seen, reasoning_ids=reasoning_ids
        )
        async with aclosing(encoded(service, thread.session.key, answering.turn, encoder)) as rest:
            async for each in rest:
                yield each

    stack.enter_context(service.streaming())
    return EventStream(frames(), service.grace)


async def _act(thread: Thread, body: RunPost, at: int) -> Answering:
    id, text, files = body.question(at)
    sent: list[Choice | Result]
    if body.has_reply(at) and not body.regenerates:
        sent = [*body.choices(), *body.results(at)]
        return await thread.decide(await thread.answer_to(id), sent)
    question = await thread.question(id, text, files)
    if body.regenerates:
        return await thread.regenerate(question)
    # The client sends no new question without an answer to each interrupt. The question itself
    # denies those that are left, and is asked even if the time for deciding is over.
    if choices := list(body.choices(cancelled=False)):
        if (earlier := body.last_question(at)) is None:
            raise NotFoundError("The reply did not ask for this approval.")
        with suppress(ConflictError):
            sent = [*choices, *body.results(earlier, at)]
            await thread.decide(await thread.answer_to(body.question(earlier)[0]), sent)
    return await thread.submit(question, may_edit=True)


async def _history(
    session: Session,
    stored: Sequence[Message],
    followed: Answering | None,
    reveal: Container[str],
    files: str,
) -> list[Json]:
    """Return the stored messages, without the reply that the run goes on to stream."""
    messages: list[Json] = []
    for turn, asked in turns_of(stored, reveal):
        messages += (said(each, files) for each in asked)
        number = turn[0].turn
        if followed is None or followed.turn.number != number:
            events = await so_far((await session.turn(number)).events())
            messages += reply_messages(reply_id(shown_id(turn[0]), number), events, reveal)
    return messages


async def stop_run(caller: Admitted, conversation: str) -> None:
    """Cancel the open turns, and answer once they have ended."""
    await Thread(caller, "ag-ui", conversation).stop()


def add_routes(router: APIRouter, with_options: WithOptions) -> None:
    events = media("text/event-stream")
    router.post(_ROOT, response_class=Response, responses={200: events}, dependencies=with_options)(
        run_agent
    )
    router.post(f"{_ROOT}/{{conversation:session_name}}/stop", status_code=204)(stop_run)
