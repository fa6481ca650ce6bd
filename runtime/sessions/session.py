"""The handle of a session."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Unpack

from anyio.lowlevel import checkpoint_if_cancelled

from runtime.agent.agent import Agent, Handler
from runtime.errors import (
    ClosedError,
    ConflictError,
    InvalidInputError,
    NotFoundError,
    OverloadedError,
)
from runtime.memory.message_lists import parse_with_attachments, with_author
from runtime.memory.preview import Preview
from runtime.memory.speakers import check_author
from runtime.sessions import endings
from runtime.sessions.feeds.session import SessionFeed
from runtime.sessions.forking import fork
from runtime.sessions.observed import turn_operation
from runtime.sessions.parts import Parts
from runtime.sessions.preview import preview
from runtime.sessions.recipients import Sender
from runtime.sessions.reminders import parse_reminder, to_reminder
from runtime.sessions.replacing import StoredQuestion, find_question
from runtime.sessions.request import TurnOptions, TurnRequest, check_agent
from runtime.sessions.run import TurnRun, blocked_claims
from runtime.sessions.source import TurnSource, feed_of
from runtime.sessions.transcript import to_info, to_messages_in_steps
from runtime.sessions.turn import Turn, abandon_turn
from runtime.storage.live_turns import read_live
from runtime.storage.reminder_writes import CancelReminder, SetReminder
from runtime.storage.session_writes import Append, Delete, Rename
from runtime.validation import check_count, check_text
from runtime.values.attachments import Attachment, detect_media_type, is_content_id
from runtime.values.events import Position
from runtime.values.keys import SessionKey, check_part
from runtime.values.messages import Message, Reply, SessionInfo, TurnStatus
from runtime.values.records import Claim, SessionRecord, StoredTurn, now
from runtime.values.reminders import Reminder
from runtime.values.replaced import NONE_REPLACED

MAX_TITLE_LENGTH = 1000


class Session:
    """Names a conversation. It holds nothing, so make one whenever you need it."""

    __slots__ = ("_key", "_parts", "_services")

    def __init__(self, parts: Parts, key: SessionKey) -> None:
        self._parts = parts
        self._services = parts.services
        self._key = key

    def __repr__(self) -> str:
        return f"<Session {self._key!r}>"

    @property
    def key(self) -> SessionKey:
        """The session's whole name."""
        return self._key

    async def send(self, text: str, **options: Unpack[TurnOptions]) -> Reply:
        """Take a turn and return its reply. Cancelling this call cancels a turn that it made."""
        return await self._send(text, options)

    async def regenerate(self, turn: int | None = None, **options: Unpack[TurnOptions]) -> Reply:
        """Ask the last question again, or that of `turn`, in place of its turn and all after it.

        It keeps its attachments and metadata. The other options are this call's, as for `send`.
        """
        question = await find_question(self._services.reader(self._key), self._key, turn)
        return await self._send(question, options)

    async def start_regenerating(
        self, turn: int | None = None, **options: Unpack[TurnOptions]
    ) -> Turn:
        """`regenerate`, as a turn that can be watched and that outlives its caller."""
        question = await find_question(self._services.reader(self._key), self._key, turn)
        return await self._start(question, options)

    async def _send(self, text: str | StoredQuestion, options: TurnOptions) -> Reply:
        async with self._attend(text, options, hold_retry=False) as (turn, is_repeat):
            try:
                return await turn.result()
            except ClosedError:
                record = turn._feed.feed.record
                # An interrupted turn with a failure was given up, and would only fail again.
                if not is_repeat or record.status is not TurnStatus.INTERRUPTED or record.failure:
                    raise
        # It repeated a request whose process then died. Carry that turn on.
        async with self._attend(text, options, hold_retry=False) as (turn, _):
            return await turn.result()

    @asynccontextmanager
    async def stream(self, text: str, **options: Unpack[TurnOptions]) -> AsyncIterator[Turn]:
        """Take a turn and watch it. Leaving early cancels a turn that this call made."""
        async with self._attend(text, options, hold_retry=True) as (turn, _):
            yield turn

    async def start(self, text: str, **options: Unpack[TurnOptions]) -> Turn:
        """Start a turn that outlives its caller. Its question is stored when this returns."""
        return await self._start(text, options)

    async def _start(self, text: str | StoredQuestion, options: TurnOptions) -> Turn:
        run, is_own = await self._begin(text, options, ())
        await run.acceptance.settled()
        if run.accepted:
            return Turn(self._parts, run, run.request, Sender.of(run) if is_own else None)
        return await self._join(run, hold_retry=True)

    @asynccontextmanager
    async def _attend(
        self, text: str | StoredQuestion, options: TurnOptions, *, hold_retry: bool
    ) -> AsyncIterator[tuple[Turn, bool]]:
        """Give the turn, and whether storage found the request to be a repeat."""
        self._parts.registry.check_may_wait(self._key)
        run, is_own = await self._begin(text, options, blocked_claims.get())
        source = TurnSource(self._parts, run)
        try:
            await run.acceptance.settled()
            if run.accepted:
                options.pop("attachments", None)  # They are stored, and the turn may wait long.
                sender = Sender.of(run) if is_own else None
                yield Turn(self._parts, source, run.request, sender), False
            else:
                yield await self._join(run, hold_retry), True
        finally:
            if is_own:
                await abandon_turn(self._parts, source)

    async def _begin(
        self, text: str | StoredQuestion, options: TurnOptions, blocks: tuple[Claim, ...]
    ) -> tuple[TurnRun, bool]:
        """Return the run, and whether this call made it."""
        registry = self._parts.registry
        request = TurnRequest.parse(text, options, self._services.limits, blocks)
        await checkpoint_if_cancelled()
        services, key = self._services, self._key
        describe = partial(
            turn_operation, services, key, request, "direct", is_asked=isinstance(text, str)
        )
        with services.observers.admitting(describe) as watch:
            refusal = await self._check_quota(request)
            try:
                return registry.begin(key, request, refusal, watch), True
            except OverloadedError:
                # Joining takes no room.
                if (run := registry.find_repeated(key, request)) is None:
                    raise
                if watch:
                    run.add_repeat(watch)
                return run, False

    async def _check_quota(self, request: TurnRequest) -> OverloadedError | None:
        """A request with an id may repeat a turn that is paid for, so storage decides on those."""
        self._parts.registry.check_open()
        try:
            await self._services.resources.quotas.check_in_order(self._key)
        except OverloadedError as error:
            if request.request_id is None:
                raise
            return error
        return None

    async def _join(self, run: TurnRun, hold_retry: bool) -> Turn:
        """For a run that got no turn of its own: raise why, or give the turn that it repeats."""
        await run.log.wait_for_end()  # So that its room is free when the caller tries again.
        number = run.acceptance.result().number
        session = run.acceptance.outcome.session
        if session is None or (stored := await self._read_turn(session, number)) is None:
            raise endings.deleted()
        sender = self._parts.retries.hold(session, stored, run.request) if hold_retry else None
        return Turn(self._parts, feed_of(self._parts, session, stored), run.request, sender)

    async def _read_turn(self, session: SessionRecord, number: int) -> StoredTurn | None:
        found = await self._services.reader(self._key).turns(session.id, number, number)
        return found[0] if found else None

    async def turn(self, number: int) -> Turn:
        """Attach to a turn, open or ended, whichever process runs it."""
        if type(number) is not int:
            raise InvalidInputError(f"A turn's number is an int, not {type(number).__name__}.")
        session = await self._services.reader(self._key).session(self._key)
        if (
            session
            and 0 < number <= session.last_turn
            and (stored := await self._read_turn(session, number))
        ):
            return Turn(self._parts, feed_of(self._parts, session, stored))
        raise NotFoundError(f"The session has no turn {number}.")

    def events(self, after: Position | int | str | None = None) -> SessionFeed:
        """Give the events of one turn after another, whichever process runs or appends them.

        `after` is the position of an event, or the number of a turn. Without it, the feed begins
        with the open turn, or else the next.
        """
        self._services.check_thread()
        return SessionFeed(self._parts, self._key, after)

    async def history(
        self, limit: int | None = None, before: int | None = None, *, replaced: bool = False
    ) -> list[Message]:
        """Return the messages, oldest first, of the last `limit` turns before turn `before`.

        Turns that were replaced are left out, and not counted, unless `replaced` is true.
        """
        check_count("limit", limit)
        check_count("before", before)
        session = await self._services.reader(self._key).session(self._key)
        if session is None:
            return []
        self._parts.registry.cache.touch(self._key)
        last = session.last_turn if before is None else max(min(before - 1, session.last_turn), 0)
        hidden = NONE_REPLACED if replaced else session.replaced
        first = 1 if limit is None else hidden.start_of_last(limit, last)
        turns = await read_live(self._services.reader(self._key), session.id, hidden, first, last)
        return await to_messages_in_steps(session, turns)

    async def fork(self, conversation: str, *, before: int | None = None) -> "Session":
        """Copy the turns that have ended, or those before turn `before`, to a new session.

        It is in the same scope, and shares nothing with this one. Replaced turns are left behind,
        and the others are numbered from 1. A name that is in use is a `ConflictError`.
        """
        check_count("before", before, 1)
        origin = self._key
        key = SessionKey(origin.tenant, origin.user, origin.source, conversation)
        self._parts.registry.check_open()
        await self._services.forks.of(origin).run(fork, self._services, origin, key, before)
        return Session(self._parts, key)

    async def attachment(self, id: str) -> Attachment:
        """Read one of this session's attachments back. Its name is in the message that has it."""
        if not isinstance(id, str):
            raise InvalidInputError(f"An attachment's id is a str, not {type(id).__name__}.")
        reader = self._services.reader(self._key)
        session = await reader.session(self._key) if is_content_id(id) else None
        if session is None or (data := await reader.blob(session.id, id)) is None:
            raise NotFoundError("The session has no such attachment.")
        return Attachment(data, detect_media_type(data) or "")

    async def append(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        attachments: Sequence[Attachment] | None = None,
        author: str | None = None,
        request_id: str | None = None,
    ) -> bool | None:
        """Store OpenAI-style messages, all or none, with no model call.

        Each user message begins a turn. If the last is an unanswered question, a turn with that
        same text adopts it. `attachments` go with the last user message. A message's `name` is its
        author, and `author` is that of the others. With a `request_id`, return whether the messages
        were stored, which those of a repeat are not.
        """
        limits, peers = self._services.limits, self._services.peers
        author = check_author(author)
        if request_id is not None:
            request_id = check_part("request_id", request_id)
            peers.check_format_2("An append cannot have a request_id")

        def prepare() -> Append:
            parsed = with_author(parse_with_attachments(messages, attachments, limits), author)
            return Append(self._key, parsed, now(), request_id, signs=peers.know_format_2)

        write = await self._services.parse(messages, prepare)
        if write.blobs:
            peers.check_may_store_attachments()
        if not write.messages:
            return None if request_id is None else False
        receipt = self._services.submit(write)
        if (number := await receipt.wait()) is None:
            return None if request_id is None else True
        assert receipt.outcome.session is not None
        stored = await self._read_turn(receipt.outcome.session, number)
        if stored and all(row.content != write.messages[0].content for row in stored.messages):
            raise ConflictError(
                f"This request_id belongs to turn {number}, which has other messages. "
                "Use a new one."
            )
        return False

    async def preview(
        self,
        question: str,
        *,
        agent: Agent | Handler | None = None,
        instructions: str | None = None,
        attachments: Sequence[Attachment] | None = None,
        author: str | None = None,
        recall: bool = True,
    ) -> Preview:
        """Give the prompt that a turn would send now, and the reasons. Nothing is stored.

        With `recall=False` nothing is recalled, which suits a question that only holds a place.
        """
        options = TurnOptions(
            agent=agent, instructions=instructions, attachments=attachments, author=author
        )
        request = TurnRequest.parse(question, options, self._services.limits)
        return await preview(self._services, self._parts.finder, self._key, request, recall)

    async def info(self) -> SessionInfo | None:
        """Return what `Scope.sessions` lists of it, or None if nothing is stored."""
        session = await self._services.reader(self._key).session(self._key)
        return None if session is None else to_info(session)

    async def summary(self) -> str | None:
        """Return the latest summary that a model wrote, if there is one."""
        session = await self._services.reader(self._key).session(self._key)
        if session is None or not session.latest_summary:
            return None
        latest = (await self._services.reader(self._key).marks(session.id)).latest
        return (latest.text or None) if latest else None

    async def summarize(self, *, whole: bool = False) -> str | None:
        """Summarize all that has left the verbatim window, and return the summary.

        With `whole`, extend it by the other turns that have ended. That result is not stored.
        """
        if session := await self._services.reader(self._key).session(self._key):
            async with self._services.pool.slot_released():
                if whole:
                    return await self._parts.summarizer.whole(session)
                await self._parts.summarizer.demand(session)
        return await self.summary()

    async def wait_until_indexed(self, *, agent: Agent | Handler | None = None) -> None:
        """Return when what has been said can be recalled by meaning, or raise what prevents it."""
        self._parts.registry.check_open()
        recall = (check_agent(agent) or await self._services.agent_for(self._key)).recall
        if recall and recall.embeddings:
            await self._parts.indexer.demand(self._key, recall.embeddings)

    async def remind(
        self, name: str, when: timedelta | datetime, data: Any = None, *, queue: str = "default"
    ) -> Reminder:
        """Store a reminder about this session, in place of any that has that name.

        `when` is a delay, or a time with its zone. Then an actor that takes `queue` gets the
        `Reminder`, in any process: see `ActorRef.take_reminders`. `data` is a small JSON value.
        """
        record = parse_reminder(name, when, data, queue)
        self._services.peers.check_format_2("A reminder cannot be set")
        await self._services.submit(SetReminder(self._key, record)).wait()
        return to_reminder(self._key, record)

    async def cancel_reminder(self, name: str) -> bool:
        """Remove a reminder, and return whether there was one. One that has fired goes on."""
        write = CancelReminder(self._key, check_part("name", name))
        return await self._services.submit(write).wait()

    async def reminders(self) -> list[Reminder]:
        """Return the reminders that have not been handled yet, the earliest first."""
        session = await self._services.reader(self._key).session(self._key)
        return [to_reminder(self._key, each) for each in session.reminders] if session else []

    async def rename(self, title: str) -> None:
        """Set the title that `Scope.sessions` shows."""
        if isinstance(title, str) and len(title) > MAX_TITLE_LENGTH:
            raise InvalidInputError(f"Shorten the title to {MAX_TITLE_LENGTH} characters or fewer.")
        title = check_text("The title", title, 4 * MAX_TITLE_LENGTH)
        await self._services.submit(Rename(self._key, title)).wait()

    async def delete(self) -> bool:
        """Delete the session and cancel its open turns. Return whether it existed."""
        return await self._services.submit(Delete(self._key)).wait()
