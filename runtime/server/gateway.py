"""The simplest route: a question goes in, and the reply's bare text comes out."""

from collections.abc import AsyncGenerator

from fastapi import APIRouter, Request, Response

from runtime.server.caller import Admitted, RequestId, UntilSent, WithOptions
from runtime.server.errors import to_api_error
from runtime.server.replies import RelayedReply
from runtime.server.route import report
from runtime.server.streaming import TextStream, media, while_connected
from runtime.server.views import BodyWithUploads


class GatewayQuestion(BodyWithUploads):
    query: str
    session_id: str | None = None
    author: str | None = None


class ReplyAborted(Exception):
    """Makes the server drop the connection: bare text has no other way to say that it is cut."""


async def stream_reply(
    caller: Admitted,
    stack: UntilSent,
    request: Request,
    body: GatewayQuestion,
    request_id: RequestId = None,
) -> Response:
    """Stream the reply's text. A failure after the first text aborts the response."""
    conversation = body.session_id or "default_session"
    operation = caller.question("gateway", conversation, body.query, request_id)
    files = await caller.attachments(body)
    options = caller.options(attachments=files, author=body.author)
    running = caller.service.run_attached(operation, **options)
    stack.enter_context(caller.service.streaming())
    relayed = await stack.enter_async_context(running)
    first = await while_connected(request.receive, lambda: anext(relayed, ""))
    response = TextStream(_pieces(first, relayed))
    response.headers.update(relayed.headers)
    return response


async def _pieces(first: str, relayed: RelayedReply) -> AsyncGenerator[bytes]:
    yield first.encode(errors="replace")
    try:
        async for piece in relayed:
            yield piece.encode(errors="replace")
    except Exception as error:
        report(error)
        raise ReplyAborted(to_api_error(error).message) from None


def add_routes(router: APIRouter, with_options: WithOptions) -> None:
    router.post(
        "/api/v1/chat/stream",
        response_class=Response,
        responses={200: media("text/plain")},
        dependencies=with_options,
    )(stream_reply)
