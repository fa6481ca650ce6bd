"""The handle of one user's sessions. Every read and write goes through one."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from runtime.agent.agent import Agent, Handler
from runtime.agent.output import typed_output
from runtime.errors import InvalidInputError
from runtime.memory.cleaning import well_formed
from runtime.memory.message_lists import parse_with_attachments
from runtime.recall.finder import Hit
from runtime.sessions.feeds.changes import ChangeFeed
from runtime.sessions.observed import stateless_operation
from runtime.sessions.parts import Parts
from runtime.sessions.request import check_agent
from runtime.sessions.session import Session
from runtime.sessions.stateless import STATELESS, StatelessRun
from runtime.sessions.transcript import to_info
from runtime.sessions.turn import ReplyStream, abandon_call
from runtime.validation import check_choice, check_count, check_text
from runtime.values.attachments import Attachment, blobs_of
from runtime.values.keys import SessionKey, check_part
from runtime.values.limits import Priority
from runtime.values.messages import Reply, Role, SessionInfo

# Past any real list, and within what every database takes as a bound.
_MAX_ROWS = 2**31 - 1


class Scope:
    """A tenant, a user and a source. It can reach no session of another."""

    __slots__ = ("_owner", "_parts")

    def __init__(self, parts: Parts, tenant: str, user: str, source: str) -> None:
        self._parts = parts
        self._owner = (
            check_part("tenant", tenant),
            check_part("user", user),
            check_part("source", source).lower(),
        )

    def __repr__(self) -> str:
        return f"<Scope {self._owner!r}>"

    def session(self, conversation: str) -> Session:
        """Return a handle. The session itself is made by its first message."""
        return Session(self._parts, SessionKey(*self._owner, conversation))

    async def complete(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        agent: Agent | Handler | None = None,
        priority: Priority | str = Priority.MEDIUM,
        attachments: Sequence[Attachment] | None = None,
        output: Any = None,
    ) -> Reply:
        """Ask the model once, on the same pool and limits as turns. Nothing is stored.

        `attachments` go with the last user message. A `Handler` has no model to ask, so with one
        this needs `agent=`.
        """
        async with self.complete_stream(
            messages, agent=agent, priority=priority, attachments=attachments, output=output
        ) as stream:
            return await stream.result()

    @asynccontextmanager
    async def complete_stream(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        agent: Agent | Handler | None = None,
        priority: Priority | str = Priority.MEDIUM,
        attachments: Sequence[Attachment] | None = None,
        output: Any = None,
    ) -> AsyncIterator[ReplyStream]:
        """`complete`, with the reply as it arrives. Leaving early cancels the call."""
        services, registry = self._parts.services, self._parts.registry
        registry.check_open()
        parse = partial(parse_with_attachments, messages, attachments, services.limits)
        parsed = await services.parse(messages, parse)
        given = [each.content for each in parsed]
        if not (spoken := well_formed(given)):
            raise InvalidInputError("messages needs a user's or an assistant's message with text.")
        make_run = partial(
            StatelessRun,
            services,
            SessionKey(*self._owner, STATELESS),
            [message.text for message in given if message.role is Role.SYSTEM],
            spoken,
            check_agent(agent),
            check_choice("priority", priority, Priority),
            typed_output(output),
            blobs_of(file for each in parsed for file in each.attachments),
        )
        describe = partial(stateless_operation, services, self._owner, given, agent)
        with services.observers.admitting(describe) as watch:
            await services.resources.quotas.check_new(*self._owner[:2])
            registry.check_open()  # It may have closed meanwhile.
            registry.begin_stateless(run := make_run(watch))
        try:
            yield ReplyStream(self._parts, run)
        finally:
            await abandon_call(run)

    async def search(
        self, query: str, *, conversation: str | None = None, limit: int = 20, matches: bool = False
    ) -> list[Hit]:
        """Find messages by their words, the best first, in one session or in all of this scope.

        With `matches`, each hit also names its words that match, for a page to mark.
        """
        services, registry = self._parts.services, self._parts.registry
        registry.check_open()
        query = check_text("The query", query, services.limits.max_message_bytes)
        check_count("limit", limit or 0, 1)
        reach = self._owner if conversation is None else SessionKey(*self._owner, conversation)
        return await self._parts.finder.search(reach, query, limit, matches)

    async def sessions(self, limit: int | None = None, offset: int = 0) -> list[SessionInfo]:
        """List the sessions, the most recently active first."""
        check_count("limit", limit)
        check_count("offset", offset)
        found = await self._parts.services.reader(self._owner).recent_sessions(
            self._owner, limit and min(limit, _MAX_ROWS), min(offset, _MAX_ROWS)
        )
        return list(map(to_info, found))

    def changes(self, after: str | None = None) -> ChangeFeed:
        """Tell of each session that any process makes, renames, deletes or adds to, from now on.

        With `after`, the position of a change, it begins with a "reset": list the sessions again.
        """
        self._parts.services.check_thread()
        return ChangeFeed(self._parts, self._owner, after)
