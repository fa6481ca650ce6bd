"""The handle of a session."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Unpack

from anyio.lowlevel import checkpoint_if_cancelled

from runtime.agent.agent import Agent
from runtime.errors import ClosedError, InvalidInputError, NotFoundError, OverloadedError
from runtime.memory.message_lists import parse_messages
from runtime.memory.preview import Preview
from runtime.sessions import endings
from runtime.sessions.deadlock import check_may_wait, held_up
from runtime.sessions.previewing import preview
from runtime.sessions.registry import SessionRegistry
from runtime.sessions.replay import Replay
from runtime.sessions.request import TurnOptions, TurnRequest
from runtime.sessions.run import TurnRun
from runtime.sessions.transcript import to_messages
from runtime.sessions.turn import Turn, abandon
from runtime.storage.writes import Append, Delete, Rename
from runtime.validation import check_count, check_text
from runtime.values.keys import SessionKey
from runtime.values.messages import Message, Reply
from runtime.values.records import SessionRecord, now

MAX_TITLE_LENGTH = 1000


class Session:
    """Names a conversation. It holds nothing, so make one whenever you need it."""

    __slots__ = ("_key", "_registry")

    def __init__(self, registry: SessionRegistry, key: SessionKey) -> None:
        self._registry = registry
        self._key = key

    def __repr__(self) -> str:
        return f"<Session {self._key!r}>"

    @property
    def key(self) -> SessionKey:
        return self._key

    async def send(self, text: str, **options: Unpack[TurnOptions]) -> Reply:
        """Take a turn and return its reply. Cancelling this call cancels a turn that it made."""
        async with self.stream(text, **options) as turn:
            try:
                return await turn.result()
            except ClosedError:
                if not isinstance(turn._feed, Replay):
                    raise
        # It repeated a request whose process then died. Carry that turn on.
        async with self.stream(text, **options) as turn:
            return await turn.result()

    @asynccontextmanager
    async def stream(self, text: str, **options: Unpack[TurnOptions]) -> AsyncIterator[Turn]:
        """Take a turn and watch it. Leaving early cancels a turn that this call made."""
        check_may_wait(self._registry, self._key)
        run, is_own = await self._begin(text, options)
        if not is_own:
            yield Turn(self._registry, run)
            return
        run.holds_up = held_up.get()
        try:
            yield await self._accepted(run)
        finally:
            await abandon(run)

    async def start(self, text: str, **options: Unpack[TurnOptions]) -> Turn:
        """Start a turn that outlives its caller. Its question is stored when this returns."""
        run, _ = await self._begin(text, options)
        return await self._accepted(run)

    async def _begin(self, text: str, options: TurnOptions) -> tuple[TurnRun, bool]:
        registry = self._registry
        request = TurnRequest.parse(text, options, registry.limits)
        await checkpoint_if_cancelled()
        try:
            return registry.begin(self._key, request), True
        except OverloadedError:
            # Joining takes no room.
            if run := registry.find_open(self._key, request):
                return run, False
            raise

    async def _accepted(self, run: TurnRun) -> Turn:
        outcome = await run.acceptance.settled()
        if run.accepted:
            return Turn(self._registry, run)
        await run.wait_for_end()  # So that its room is free when the caller tries again.
        if outcome.error is not None:
            raise outcome.error
        # The request is a repeat.
        turn = outcome.session and await self._attach(outcome.session, outcome.result.number)
        if turn is None:
            raise endings.deleted()
        return turn

    async def _attach(self, session: SessionRecord, number: int) -> Turn | None:
        registry = self._registry
        for stored in await registry.storage.turns(session.id, number, number):
            run = registry.runs.get(stored.record.claim) if stored.record.claim else None
            return Turn(
                registry, run if run and run.accepted else Replay(registry, session, stored)
            )
        return None

    async def turn(self, number: int) -> Turn:
        """Attach to a turn, open or ended, whichever process runs it."""
        if type(number) is not int:
            raise InvalidInputError(f"A turn's number is an int, not {type(number).__name__}.")
        session = await self._registry.storage.session(self._key)
        if (
            session
            and 0 < number <= session.last_turn
            and (turn := await self._attach(session, number))
        ):
            return turn
        raise NotFoundError(f"The session has no turn {number}.")

    async def history(self, limit: int | None = None, before: int | None = None) -> list[Message]:
        """Return the messages, oldest first, of the last `limit` turns before turn `before`."""
        check_count("limit", limit)
        check_count("before", before)
        session = await self._registry.storage.session(self._key)
        if session is None:
            return []
        self._registry.entries.touch(self._key)
        last = session.last_turn if before is None else max(min(before - 1, session.last_turn), 0)
        first = 1 if limit is None else max(last - limit + 1, 1)
        return to_messages(session.id, await self._registry.storage.turns(session.id, first, last))

    async def append(self, messages: Sequence[Mapping[str, Any]]) -> None:
        """Store OpenAI-style messages, all or none, with no model call.

        Each user message begins a turn. If the last is an unanswered question, a turn with that
        same text adopts it.
        """
        if parsed := parse_messages(messages, self._registry.limits.max_message_bytes):
            await self._registry.submit(Append(self._key, parsed, now())).wait()

    async def preview(
        self, question: str, *, agent: Agent | None = None, instructions: str | None = None
    ) -> Preview:
        """Give the prompt that a turn would send now, and the reasons. Nothing is stored."""
        options = TurnOptions(agent=agent, instructions=instructions)
        request = TurnRequest.parse(question, options, self._registry.limits)
        return await preview(self._registry, self._key, request)

    async def summary(self) -> str | None:
        """Return the latest summary that a model wrote, if there is one."""
        session = await self._registry.storage.session(self._key)
        if session is None or not session.latest_summary:
            return None
        latest = (await self._registry.storage.marks(session.id)).latest
        return (latest.text or None) if latest else None

    async def summarize(self) -> str | None:
        """Summarize all that has left the verbatim window, and return the summary."""
        if session := await self._registry.storage.session(self._key):
            async with self._registry.pool.stand_aside():
                await self._registry.summaries.demand(session)
        return await self.summary()

    async def wait_until_indexed(self, *, agent: Agent | None = None) -> None:
        """Return when what has been said can be recalled by meaning, or raise what prevents it."""
        registry = self._registry
        registry.check_open()
        if agent is not None and not isinstance(agent, Agent):
            raise InvalidInputError(f"agent must be an Agent, not {type(agent).__name__}.")
        recall = (agent or await registry.agent_for(self._key)).recall
        if recall and recall.embeddings and registry.finder.meaning:
            await registry.finder.meaning.demand(self._key, recall.embeddings)

    async def rename(self, title: str) -> None:
        """Set the title that `Scope.sessions` shows."""
        if isinstance(title, str) and len(title) > MAX_TITLE_LENGTH:
            raise InvalidInputError(f"Shorten the title to {MAX_TITLE_LENGTH} characters or fewer.")
        title = check_text("The title", title, 4 * MAX_TITLE_LENGTH)
        await self._registry.submit(Rename(self._key, title)).wait()

    async def delete(self) -> bool:
        """Delete the session and cancel its open turns. Return whether it existed."""
        return await self._registry.submit(Delete(self._key)).wait()
