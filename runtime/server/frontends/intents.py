"""What a front end's copy of a conversation may mean.

Such a client posts its whole history and no idempotency key. The stored history is the truth, so a
protocol takes only a `Question` or some decisions from the copy, and calls one method here.

A question keeps the client's id through edits and regenerations. That id is stored in its turn's
metadata, with the action that made the turn. Each turn gets a `request_id` that follows from what
was asked, so that of two equal requests at once, in any processes, the second joins the first.

| Action | It joins | Otherwise |
|---|---|---|
| Submit | The turn that has this question now | A new turn, or a conflict if the id is in use |
| Edit | An open turn with this content, or the answered edit to it | A turn in place of the old |
| Regenerate | An open regeneration | A turn in place of the old |

An edit or a regeneration of a question that never arrived submits it. A regeneration of other
content than the stored one is an edit that never arrived. Every turn is sent with `merge`, since
a user who writes again in place of deciding would otherwise queue behind their own decision.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from runtime import (
    Attachment,
    ClosedError,
    ConflictError,
    InvalidInputError,
    Message,
    NotAllowedError,
    NotFoundError,
    Position,
    Role,
    Turn,
    TurnCancelledError,
    TurnStatus,
)
from runtime.server.caller import Caller
from runtime.server.frontends.following import so_far
from runtime.server.frontends.replies import Call, Calls

Action = Literal["submit", "edit", "regenerate"]

# The key of a turn's metadata that has the client's `id` and the `action`.
MARK = "front_end"
MAX_ID_LENGTH = 128
_STORED_FILE = re.compile("/attachments/([0-9a-f]{1,128})$")
# The id of a stored message, by which a client knows a question that came by another route.
_STORED_ID = re.compile("[0-9a-f]{16}-[0-9]+-[0-9]+")
_REPLY_ID = re.compile("(.+):([0-9]{1,9})", re.DOTALL)
_ANSWERED = (TurnStatus.COMPLETED, TurnStatus.MERGED)
# Nearly every search ends in the last turn or two, so the first page is short.
_FIRST_PAGE, _PAGE = 2, 100
# How far back open turns are looked for, past those that were appended or merged after them.
RECENT_TURNS = 50


class File(NamedTuple):
    """`url` is a data URL, or the one at which the session serves an attachment."""

    url: str
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    text: str
    files: Sequence[Attachment] = ()

    @property
    def content(self) -> list[str]:
        return [self.text, *(file.id for file in self.files)]

    def is_stored_as(self, message: Message) -> bool:
        return self.content == [message.text, *(file.id for file in message.attachments)]


class Choice(NamedTuple):
    """The user's answer to a request for approval. `pending_id` is a `PendingCall`'s id."""

    pending_id: str
    approved: bool
    reason: str = ""


class Result(NamedTuple):
    """What a tool gave in the client. `call_id` is a `Call`'s id."""

    call_id: str
    value: Any
    is_error: bool = False


class Answering(NamedTuple):
    """A turn to show. The client has its events up to `seen` already."""

    turn: Turn
    question_id: str
    seen: Position | None = None

    @property
    def reply_id(self) -> str:
        return reply_id(self.question_id, self.turn.number)


def _mark(message: Message) -> Mapping[str, Any]:
    mark = message.metadata.get(MARK)
    return mark if isinstance(mark, Mapping) else {}  # An import can hold anything.


def shown_id(message: Message) -> str:
    """The id by which a client knows the first message of a turn."""
    id = _mark(message).get("id")
    return id if isinstance(id, str) else message.id


def reply_id(question_id: str, turn: int) -> str:
    return f"{question_id}:{turn}"


def files_url(mount: str, conversation: str) -> str:
    return f"{mount}/api/v1/sessions/{quote(conversation, safe='')}/attachments"


class Thread:
    """One session, as a front end's request acts on it.

    `tools` are those that the client declares, each with `name`, `description` and `parameters`.
    They are ignored unless the host allows them, and so are its `instructions`.
    """

    def __init__(
        self,
        caller: Caller,
        route: Literal["ai-sdk", "ag-ui"],
        conversation: str,
        tools: Sequence[Mapping[str, Any]] = (),
        instructions: str | None = None,
    ) -> None:
        self.session = caller.session(conversation)
        self._caller = caller
        self._route = route
        self._tools = tools if caller.service.client_tools else ()
        self._instructions = instructions if caller.service.client_instructions else None

    async def question(self, id: str, text: str, files: Sequence[File] = ()) -> Question:
        """Check the id and read the files. No URL is fetched."""
        if not (0 < len(id) <= MAX_ID_LENGTH and id.isprintable()):
            raise InvalidInputError(
                f"A message's id has 1 to {MAX_ID_LENGTH} printable characters."
            )
        if not files:
            return Question(id, text)
        service = self._caller.service
        # A short URL can name a large file, so they are counted before any is read.
        if len(files) > (most := service.limits.max_attachments):
            raise InvalidInputError(f"A message can have up to {most} attachments.")
        stored, room = {}, service.limits.max_total_attachment_bytes
        for file in files:
            if not file.url.startswith("data:") and (found := _STORED_FILE.search(file.url)):
                stored[file.url] = await self.session.attachment(found[1])
                if (room := room - len(stored[file.url].data)) < 0:
                    raise InvalidInputError(
                        "A message's attachments can have up to "
                        f"{service.limits.max_total_attachment_bytes} bytes together."
                    )

        def decode() -> list[Attachment]:
            return [
                replace(stored[url], name=name)
                if url in stored
                else Attachment.from_data_url(url, name=name)
                for url, name in files
            ]

        return Question(id, text, await service.decode(self._caller.identity.tenant, decode))

    async def find(self, question_id: str) -> Message | None:
        """Return the question as it is stored now. One that was cut off is a `ConflictError`."""
        limit, before = _FIRST_PAGE, None
        while page := await self.session.history(limit, before, replaced=True):
            for message in reversed(page):
                if message.role is Role.USER and shown_id(message) == question_id:
                    if message.replaced_by:
                        raise ConflictError("This message was replaced. Load the history again.")
                    return message
            limit, before = _PAGE, page[0].turn
        return None

    async def submit(self, question: Question, *, may_edit: bool = False) -> Answering:
        """Ask a new question. This reads no history, unless the id was in use before.

        `may_edit` is for a protocol in which an edit is only a known id with other content.
        """
        stored = await self.find(question.id) if _STORED_ID.fullmatch(question.id) else None
        if stored is None:
            try:
                answering = await self._start("submit", question)
            except (ConflictError, TurnCancelledError):
                if (stored := await self.find(question.id)) is None:
                    raise
            else:
                stored = await self.find(question.id) if answering.turn.is_repeat else None
                if stored is None or stored.turn == answering.turn.number:
                    return answering
        if question.is_stored_as(stored):
            return await self._join(stored)
        if not may_edit:
            raise ConflictError("The message with this id has other content. Use a new id.")
        return await self._edit(question, stored)

    async def edit(self, question: Question) -> Answering:
        if (stored := await self.find(question.id)) is None:
            return await self.submit(question)
        return await self._edit(question, stored)

    async def regenerate(self, question: Question) -> Answering:
        if (stored := await self.find(question.id)) is None:
            return await self.submit(question)
        if not question.is_stored_as(stored):
            return await self._edit(question, stored)
        if stored.status.is_open and _mark(stored).get("action") == "regenerate":
            return await self._join(stored)
        return await self._start("regenerate", question, stored)

    async def _edit(self, question: Question, stored: Message) -> Answering:
        is_done = stored.status in _ANSWERED and _mark(stored).get("action") == "edit"
        if question.is_stored_as(stored) and (stored.status.is_open or is_done):
            return await self._join(stored)
        return await self._start("edit", question, stored)

    async def _join(self, first: Message) -> Answering:
        return Answering(await self.session.turn(first.turn), shown_id(first))

    async def _start(
        self, action: Action, question: Question, replaced: Message | None = None
    ) -> Answering:
        # A submit's key has no content, so that the same id with other content is a conflict.
        asked = [action, question.id, *([replaced.turn, *question.content] if replaced else [])]
        request_id = hashlib.blake2b(json.dumps(asked).encode(), digest_size=16).hexdigest()
        caller, conversation = self._caller, self.session.key.conversation
        operation = caller.question(self._route, conversation, question.text, request_id)
        metadata: dict[str, Any] = {MARK: {"id": question.id, "action": action}}
        own: dict[str, Any]
        if replaced and action == "regenerate":
            operation = replace(operation, messages=())
            own = {"turn": replaced.turn, "metadata": {**replaced.metadata, **metadata}}
        else:
            own = {"replace": replaced and replaced.turn, "metadata": metadata}
            own["attachments"] = question.files
        if self._instructions:
            own["instructions"] = self._instructions
        options = caller.options(**own, on_busy="merge", client_tools=self._tools)
        return Answering(await caller.service.start(operation, **options), question.id)

    async def answer_to(self, question_id: str) -> Answering:
        if (stored := await self.find(question_id)) is None:
            raise NotFoundError("The conversation has no such question. Load the history again.")
        return await self._join(stored)

    async def reply(self, id: str) -> Answering:
        """Return the turn of the reply that has this id."""
        if found := _REPLY_ID.fullmatch(id):
            page = await self.session.history(1, int(found[2]) + 1)
            if page and reply_id(shown_id(page[0]), page[0].turn) == id:
                return await self._join(page[0])
        raise NotFoundError("The conversation has no such reply. Load the history again.")

    async def decide(self, answering: Answering, sent: Iterable[Choice | Result]) -> Answering:
        """Make the decisions that the turn asked its user for. The stored arguments are what runs.

        A result of any other call is only the client's copy, and is passed over. So is a second
        result of a call, since the copy may be of what we sent back, which can be cut short.
        If no decision is left, what this returns has no `seen`.
        """
        turn, service, calls = answering.turn, self._caller.service, Calls()
        for event in await so_far(turn.events()):
            calls.take(event)
        decisions = {call.id: (call, each) for each in sent if (call := _asked(calls, each))}
        if not decisions:
            return answering
        if turn.status is TurnStatus.WAITING and not service.ready:
            raise ClosedError  # The last decision would start a run here.
        as_user: dict[str, Any] = {"context": self._caller.context, "as_user": True}
        for call, each in decisions.values():
            assert call.pending is not None
            if isinstance(each, Result):
                if not call.decision:
                    await turn.answer(
                        call.pending.id, each.value, is_error=each.is_error, **as_user
                    )
            elif each.approved:
                await turn.approve(each.pending_id, **as_user)
            else:
                await turn.deny(each.pending_id, each.reason, **as_user)
        waits = (call.waited_at for call, _ in decisions.values() if call.waited_at)
        return answering._replace(seen=max(waits))

    async def latest(self, *, ended: bool = False) -> Answering | None:
        """Return the last open turn. With `ended`, fall back on the last that has a reply."""
        page = await self.session.history(RECENT_TURNS)
        found = await self.last_open(page)
        if found or not ended:
            return found
        shown = [m for m in page if m.role is Role.ASSISTANT or m.status not in _ANSWERED]
        return await self._join_last(page, shown)

    async def last_open(self, page: Sequence[Message]) -> Answering | None:
        return await self._join_last(page, [each for each in page if each.status.is_open])

    async def _join_last(self, page: Sequence[Message], of: Sequence[Message]) -> Answering | None:
        if not of:
            return None
        return await self._join(next(each for each in page if each.turn == of[-1].turn))

    async def stop(self) -> None:
        """Cancel the open turns, the last first so that none starts just to be cancelled."""
        page = await self.session.history(RECENT_TURNS)
        for number in sorted({each.turn for each in page if each.status.is_open}, reverse=True):
            await (await self.session.turn(number)).cancel()


def _asked(calls: Calls, sent: Choice | Result) -> Call | None:
    """Return the call that this decides. Raising here keeps a request from being half applied."""
    if isinstance(sent, Result):
        call = calls.by_id.get(sent.call_id)
        return call if call and call.is_run_by_client else None
    if (call := calls.by_pending_id.get(sent.pending_id)) is None:
        raise NotFoundError("The reply did not ask for this approval.")
    if not call.is_the_users:
        raise NotAllowedError("Only the host can decide on this call.")
    return call
