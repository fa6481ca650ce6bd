"""The routes that OpenAI's clients call."""

import time
import uuid
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any
from urllib.parse import unquote_to_bytes

from fastapi import APIRouter, Header, Request, Response

from runtime import Attachment, NotFoundError, Operation, OverloadedError, Reply
from runtime.server.caller import Admitted, Caller, RequestId, UntilSent, WithOptions
from runtime.server.errors import FieldError, to_api_error
from runtime.server.openai_shapes import (
    SYSTEM_ROLES,
    Answer,
    ChatCompletion,
    ChatRequest,
    Choice,
    CompletionUsage,
    ModelCard,
    ModelList,
)
from runtime.server.replies import RelayedReply
from runtime.server.route import forbid_retry, report, yielding
from runtime.server.sampling import model_name
from runtime.server.streaming import EventStream, frame, media, while_connected

_HEADER = "X-Conversation-Id"
_Conversation = Annotated[
    str | None,
    Header(alias=_HEADER, description="The session, percent-encoded. Without it nothing is kept."),
]


async def list_models(caller: Admitted) -> ModelList:
    agent = await caller.service.agent_for(caller.identity, None)
    return ModelList(data=[ModelCard(id=model_name(agent))])


async def read_model(caller: Admitted, model: str) -> ModelCard:
    (card,) = (await list_models(caller)).data
    if model != card.id:
        raise NotFoundError(f"This server's only model is {card.id!r}.")
    return card


async def refuse_responses() -> None:
    raise NotFoundError(
        "This server does not have the Responses API. Use POST /v1/chat/completions, "
        "which is client.chat.completions.create() in OpenAI's SDK."
    )


async def create_completion(
    caller: Admitted,
    stack: UntilSent,
    request: Request,
    response: Response,
    body: ChatRequest,
    header: _Conversation = None,
    request_id: RequestId = None,
) -> ChatCompletion | Response:
    """With a conversation, the last message is the question and the stored history its context."""
    service = caller.service
    body.check_extras()
    conversation = None if header is None else _conversation(caller, header)
    used = body.places(with_system=service.client_instructions is not False)
    messages = [body.messages[at].as_mapping() for at in used]
    options: dict[str, Any] = {}
    files = await _decode(caller, body, used, is_stateless=conversation is None)
    if conversation is None:
        # Observers get `messages`, which stay text.
        options["messages"] = [
            {**each, "content": [*files[at], {"text": each["content"]}]} if at in files else each
            for at, each in zip(used, messages, strict=True)
        ]
        if instructions := caller.host_options.get("instructions"):
            options["messages"].insert(0, {"role": "system", "content": instructions})
    else:
        options["attachments"] = files.get(used[-1])
        options["author"] = body.messages[used[-1]].author()
        if messages[-1]["role"] != "user":
            raise FieldError("messages", f"With {_HEADER}, the last message must be the user's.")
        system = [each for each in messages if each["role"] in SYSTEM_ROLES]
        options["instructions"] = "\n\n".join(each["content"] for each in system) or None
        options = caller.options(**options)
        messages = [*system, messages[-1]]
    operation = Operation(
        route="openai",
        identity=caller.identity,
        conversation=conversation,
        messages=messages,
        model=None,
        request_id=request_id,
        sampling=body.sampling(),
    )
    try:
        agent = await service.agent_for(caller.identity, conversation)
    except OverloadedError:
        with service.runtime.observe(operation):  # It counts as a refusal.
            raise
    service.warn_if_exposed(agent)  # What a factory makes is not known at the start.
    if sampling := operation.sampling:
        # A refusal comes now, before anything is stored. A turn is tuned again where it runs.
        agent = service.tune(agent, sampling)
        options |= {"agent": agent} if conversation is None else {"sampling": sampling}
    operation = replace(operation, model=model_name(agent))
    head: dict[str, Any] = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": operation.model,
    }

    stack.enter_context(service.streaming())
    relayed = await stack.enter_async_context(service.run_attached(operation, **options))
    if conversation is not None and request_id is None:
        forbid_retry(request)  # The question is stored, and a retry would store it again.
    if body.stream:
        first = await while_connected(request.receive, lambda: anext(relayed, ""))
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        stream = EventStream(_chunks(head, first, relayed, with_usage), service.grace)
        stream.headers.update(relayed.headers)
        return stream
    reply = await while_connected(request.receive, relayed.finish)
    response.headers.update(relayed.headers)
    choice = Choice(message=Answer(content=reply.text), finish_reason=_finish_reason(reply))
    return ChatCompletion(**head, choices=[choice], usage=CompletionUsage.of(reply.usage))


async def _decode(
    caller: Caller, body: ChatRequest, used: list[int], *, is_stateless: bool
) -> dict[int, list[Attachment]]:
    """Decode the files of the messages that are used, by their place. Clients resend old ones."""
    places = [
        at
        for at in used
        if body.messages[at].files()
        and (is_stateless or at == used[-1] or body.messages[at].role in SYSTEM_ROLES)
    ]
    if not places:
        return {}
    return await caller.service.decode(caller.identity.tenant, partial(body.decode, places))


def _conversation(caller: Caller, header: str) -> str:
    try:
        name = unquote_to_bytes(header.encode("latin-1")).decode()
    except UnicodeError:
        raise FieldError(_HEADER, "Send the name as percent-encoded UTF-8.") from None
    return caller.session(name).key.conversation


def _finish_reason(reply: Reply) -> str:
    # Typed clients refuse a reason that OpenAI does not have.
    return reply.finish_reason if reply.finish_reason in ("length", "content_filter") else "stop"


async def _chunks(
    head: dict[str, Any], first: str, relayed: RelayedReply, with_usage: bool
) -> AsyncGenerator[bytes]:
    head = {**head, "object": "chat.completion.chunk"}

    def chunk(delta: dict[str, str], reason: str | None = None) -> bytes:
        return frame({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]})

    yield chunk({"role": "assistant", "content": first})
    try:
        async for piece in relayed:
            yield chunk({"content": piece})
    except Exception as error:
        report(error)
        yield frame({"error": to_api_error(error).problem.model_dump()})
        return
    yield chunk({}, _finish_reason(relayed.reply))
    if with_usage:
        usage = CompletionUsage.of(relayed.reply.usage).model_dump()
        yield frame({**head, "choices": [], "usage": usage})
    yield b"data: [DONE]\n\n"


def add_routes(router: APIRouter, with_options: WithOptions) -> None:
    router.get("/v1/models")(list_models)
    router.post(
        "/v1/chat/completions",
        response_model=ChatCompletion,
        dependencies=with_options,
        responses={200: media("text/event-stream")},
    )(create_completion)
    # A host may serve these paths itself.
    add = partial(router.add_api_route, route_class_override=yielding(router.route_class))
    add("/v1/models/{model:path}", read_model)
    add("/v1/responses", refuse_responses, methods=["POST"], include_in_schema=False)
