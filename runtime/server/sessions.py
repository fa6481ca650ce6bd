"""The routes that list, read, rename and delete sessions."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field
from starlette.convertors import PathConvertor, register_url_convertor

from runtime import InvalidInputError, Message, NotFoundError
from runtime.server.caller import Admitted, RequestId, WithOptions
from runtime.server.replies import REPLAYED
from runtime.server.views import (
    Body,
    BodyWithUploads,
    MessageView,
    PromptView,
    SessionView,
    VerdictView,
)


class _Name(PathConvertor):
    """A name may hold "/": the method and the last segment still tell every route apart."""

    regex = "(?s:.*)"  # A line break too, so that it is refused with a reason and not a bare 404.


register_url_convertor("session_name", _Name())
SESSION = "/api/v1/sessions/{conversation:session_name}"
MAX_PAGE = 200


class SessionPage(BaseModel):
    sessions: list[SessionView]
    next_offset: int | None


class MessagePage(BaseModel):
    messages: list[MessageView]
    next_before: int | None


class Summary(BaseModel):
    summary: str | None


class PreviewView(BaseModel):
    messages: list[PromptView]
    verdicts: list[VerdictView]


class Renaming(Body):
    title: str


class Forking(Body):
    conversation: str = Field(description="The name of the new session.")
    before: Annotated[int, Field(ge=1)] | None = None


class Forked(BaseModel):
    conversation: str


class Question(BodyWithUploads):
    text: str
    author: str | None = None


class PreviewQuestion(Question):
    recall: bool = True


async def list_sessions(
    caller: Admitted,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 50,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> SessionPage:
    """The caller's sessions, the most recently active first."""
    found = await caller.service.scope(caller.identity).sessions(limit + 1, offset)
    return SessionPage(
        sessions=[SessionView.model_validate(each, from_attributes=True) for each in found[:limit]],
        next_offset=offset + limit if len(found) > limit else None,
    )


async def read_session(caller: Admitted, conversation: str) -> SessionView:
    if (found := await caller.session(conversation).info()) is None:
        raise NotFoundError("There is no such session.")
    return SessionView.model_validate(found, from_attributes=True)


async def rename_session(caller: Admitted, conversation: str, body: Renaming) -> None:
    await caller.session(conversation).rename(body.title)


async def delete_session(caller: Admitted, conversation: str) -> None:
    """Delete the session, and cancel its open turns."""
    if not await caller.session(conversation).delete():
        raise NotFoundError("There is no such session.")


async def fork_session(caller: Admitted, conversation: str, body: Forking) -> Forked:
    """Copy the turns that have ended, or those before turn `before`, to a new session."""
    name = caller.session(body.conversation).key.conversation
    await caller.session(conversation).fork(name, before=body.before)
    return Forked(conversation=name)


async def list_messages(
    caller: Admitted,
    conversation: str,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 50,
    before: Annotated[int | None, Query(ge=1)] = None,
    replaced: Annotated[bool, Query(description="Include the turns that were replaced.")] = False,
) -> MessagePage:
    """The messages, oldest first, of the last `limit` turns before turn `before`."""
    found = await caller.session(conversation).history(limit, before, replaced=replaced)
    return MessagePage(
        messages=[MessageView.stored(each, caller.service.reveal) for each in found],
        next_before=next_before(found, limit),
    )


def next_before(page: Sequence[Message], limit: int) -> int | None:
    # If turn 1 was replaced, only a short page shows that there are no earlier ones.
    may_have_more = len({each.turn for each in page}) == limit and page[0].turn > 1
    return page[0].turn if may_have_more else None


async def append_message(
    caller: Admitted,
    conversation: str,
    body: Question,
    response: Response,
    request_id: RequestId = None,
) -> None:
    """Store a user's message that needs no reply. Only the host can speak as the assistant."""
    files = await caller.attachments(body)
    if not (body.text.strip() or files):
        raise InvalidInputError("The message is empty. Give it some text.")
    is_new = await caller.session(conversation).append(
        [{"role": "user", "content": body.text}],
        attachments=files,
        author=body.author,
        request_id=request_id,
    )
    if is_new is False:
        response.headers[REPLAYED] = "true"


async def read_summary(caller: Admitted, conversation: str) -> Summary:
    return Summary(summary=await caller.session(conversation).summary())


async def preview_prompt(caller: Admitted, conversation: str, body: PreviewQuestion) -> PreviewView:
    """The prompt that this question would send now, and the reasons. Nothing is stored."""
    session, reveal = caller.session(conversation), caller.service.reveal
    preview = await session.preview(
        body.text,
        attachments=await caller.attachments(body),
        author=body.author,
        instructions=caller.host_options.get("instructions"),
        recall=body.recall,
    )
    return PreviewView(
        messages=[PromptView.of(each, reveal) for each in preview.messages],
        verdicts=[VerdictView.of(each, reveal) for each in preview.verdicts],
    )


def add_routes(router: APIRouter, with_options: WithOptions) -> None:
    router.get("/api/v1/sessions")(list_sessions)
    router.get(f"{SESSION}/info")(read_session)
    router.get(f"{SESSION}/messages")(list_messages)
    router.post(f"{SESSION}/messages", status_code=204)(append_message)
    router.get(f"{SESSION}/summary")(read_summary)
    router.post(f"{SESSION}/preview", dependencies=with_options)(preview_prompt)
    router.post(f"{SESSION}/fork", status_code=201)(fork_session)
    router.patch(SESSION, status_code=204)(rename_session)
    router.delete(SESSION, status_code=204)(delete_session)
