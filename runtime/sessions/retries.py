"""Carry on a turn that cannot resume, for a caller who repeated its request.

A repeat joins its turn. If another process has that turn, nobody can tell yet whether that process
is dead. So the repeat is kept here, and is sent again if the turn then ends as interrupted.
"""

import contextvars
from contextlib import suppress
from functools import partial

from anyio.abc import TaskGroup

from runtime.errors import OverloadedError, SessionRuntimeError
from runtime.scheduler.admission import Admission
from runtime.sessions.follower import ExpectedRetry, TurnFollower
from runtime.sessions.recipients import Sender
from runtime.sessions.registry import SessionRegistry
from runtime.sessions.request import TurnRequest
from runtime.sessions.services import Services
from runtime.values.records import SessionRecord, StoredTurn


class HeldRetries:
    def __init__(self, services: Services, registry: SessionRegistry, tasks: TaskGroup) -> None:
        self._services = services
        self._registry = registry
        self._tasks = tasks
        self._context = contextvars.copy_context()
        self._admission = Admission(services.limits)
        self._held: dict[tuple[int, int], ExpectedRetry] = {}

    def get(self, session_id: int, number: int) -> ExpectedRetry | None:
        return self._held.get((session_id, number))

    def hold(self, session: SessionRecord, turn: StoredTurn, request: TurnRequest) -> Sender | None:
        """Keep `request` until the turn ends, if there is a need and there is room.

        If it is sent again, the `Sender` that this returns learns which attempt it began.
        """
        record = turn.record
        is_foreign = record.claim is not None and record.claim.process != self._services.process
        if not is_foreign or record.resume is not None or self.get(session.id, record.number):
            return None
        if self._registry.is_closing:
            return None  # It could not be sent again, and the task group may be gone.
        with suppress(OverloadedError):  # Joining a turn is never refused.
            self._admission.check(session.key.tenant)
            self._admission.enter(session.key.tenant)
            retry = self._held[session.id, record.number] = ExpectedRetry(record.attempt)
            sender = Sender(None)
            watch = partial(self._watch, session, turn, request, retry, sender)
            self._context.run(self._tasks.start_soon, watch)
            return sender
        return None

    async def _watch(
        self,
        session: SessionRecord,
        turn: StoredTurn,
        request: TurnRequest,
        retry: ExpectedRetry,
        sender: Sender,
    ) -> None:
        try:
            with suppress(SessionRuntimeError):  # The turn then stays as it ended.
                follower = TurnFollower(self._services, None, session, turn)
                # A turn that waits has no process to die with, and could be polled for hours.
                while follower.log.end is None and follower.record.claim and retry.is_coming:
                    await follower.wait_for_more()
                if retry.hides_end_of(follower.record):
                    run = self._registry.begin(session.key, request)
                    accepted = await run.acceptance.wait()
                    sender.attempt = accepted.attempt if run.accepted else None
                    return
            retry.is_coming = False
        finally:
            del self._held[session.id, turn.record.number]
            self._admission.leave(session.key.tenant)
