"""A turn's latest round of tool calls: each is recorded before it runs, and runs at most once."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, NoReturn

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from runtime.agent.approval import DecisionRequest
from runtime.agent.body import RoundCall, TurnSuspended
from runtime.agent.signatures import ToolContext
from runtime.agent.tool import Tool, ToolResult, error_result
from runtime.errors import ConflictError, InvalidInputError, SessionRuntimeError
from runtime.memory.cleaning import UNKNOWN_OUTCOME
from runtime.metering.observers import Watch, within
from runtime.sessions.journal import TurnJournal
from runtime.sessions.services import Services
from runtime.values.attachments import Attachment, Blobs, attach, blobs_of, check_attachments
from runtime.values.messages import PromptMessage, ToolCall
from runtime.values.observing import CallOutcome
from runtime.values.progress import CallState, Note, NoteKind, OpenCall, Progress
from runtime.values.records import message_id, now

logger = logging.getLogger("runtime")

NOT_STARTED = "This call was not run, because the tool could not be started. It had no effect."
_MAY_HAVE_RUN = (CallState.STARTED, CallState.UNKNOWN)


class ToolRounds:
    """A call is named by its `place` in the round, since a model may repeat an id."""

    def __init__(
        self,
        services: Services,
        journal: TurnJournal,
        session_id: int,
        number: int,
        progress: Progress,
        records_starts: bool,
    ) -> None:
        self.count = progress.rounds
        # The calls that have no result.
        self.open = {call.place: call for call in progress.open_calls}
        self._services = services
        self._journal = journal
        self._session_id = session_id
        self._number = number
        self._seq = progress.round_seq
        self._has_waited = progress.has_waited
        self._records_starts = records_starts
        # The places of the calls that this run has started and not finished.
        self._running: set[int] = set()
        self._watches: dict[int, Watch[CallOutcome]] = {}

    def calls(self) -> list[RoundCall]:
        results: dict[str | None, PromptMessage] = {}
        for message in reversed(self._journal.transcript):
            if message.tool_calls:
                return [
                    RoundCall(call.id, call.name, call.arguments, self.open[place].state)
                    if place in self.open
                    else RoundCall(
                        call.id, call.name, call.arguments, CallState.FINISHED, results.get(call.id)
                    )
                    for place, call in enumerate(message.tool_calls)
                ]
            results[message.tool_call_id] = message
        return []

    def place_of(self, call_id: str) -> int:
        for place, call in enumerate(self.calls()):
            if call.id == call_id:
                return place
        raise InvalidInputError(
            f"The latest round has no call {call_id!r:.80}. Pass it to begin_round first."
        )

    def check_finished(self) -> None:
        for _, call, state in self.open.values():
            if state is not CallState.UNKNOWN:
                raise InvalidInputError(
                    f"The call {call.id!r:.80} of the latest round has no result. "
                    "Finish the calls in `turn.calls` first."
                )

    async def begin(self, message: PromptMessage) -> None:
        journal = self._journal
        self.open = {place: OpenCall(place, call) for place, call in enumerate(message.tool_calls)}
        self.count += 1
        self._has_waited = False
        self._seq = journal.size
        await journal.add(message, Note(NoteKind.ROUND, {}) if self._records_starts else None)

    async def start(self, place: int) -> None:
        """Record that a call is about to run, if the turn records starts."""
        journal = self._journal
        await journal.wait_if_handing_over()
        journal.begin_step()
        if place in self._running or place not in self.open:
            raise InvalidInputError("This call has been started already.")
        call = self.open[place]
        self.open[place] = call._replace(state=CallState.STARTED)
        self._running.add(place)
        journal.running += 1
        if self._records_starts or call.state is CallState.APPROVED:
            try:
                await journal.add(None, Note(NoteKind.START, {"index": place}))
            except BaseException:
                self._stop_running(place)
                raise
        if watch := self._services.observers.watch_tool_call(journal.key, call.call):
            self._watches[place] = watch

    def close(self) -> None:
        """The body has ended, so the calls that are still running will get no result from it."""
        while self._watches:
            self._watches.popitem()[1].end(CallOutcome("cancelled"))

    def may_have_run(self, place: int) -> bool:
        return self.open[place].state in _MAY_HAVE_RUN and place not in self._running

    async def finish(
        self, place: int, result: PromptMessage, attachments: Sequence[Attachment] = ()
    ) -> None:
        """If the `attachments` cannot be stored, the text is stored without them, and says why."""
        del self.open[place]
        if watch := self._watches.pop(place, None):
            watch.end(CallOutcome("failed" if result.is_error else "completed", result=result.text))
        result, blobs = self._attach(result, attachments) if attachments else (result, None)
        try:
            await self._journal.add(result, None, blobs)
        finally:
            self._stop_running(place)

    def _stop_running(self, place: int) -> None:
        if place in self._running:
            self._running.remove(place)
            self._journal.work_ended()

    def _attach(
        self, result: PromptMessage, attachments: Sequence[Attachment]
    ) -> tuple[PromptMessage, Blobs | None]:
        try:
            check_attachments(attachments, self._services.limits)
            self._services.peers.check_may_store_attachments()
        except (InvalidInputError, ConflictError) as error:
            # The tool has run, so the rest of its result must not be lost.
            logger.warning("A tool's attachments were left out in %r: %s", self._journal.key, error)
            return replace(result, text=f"{result.text}\n[Its files were left out. {error}]"), None
        return attach(result, attachments), blobs_of(attachments)

    async def wait_for(self, requests: Sequence[DecisionRequest]) -> NoReturn:
        journal = self._journal
        # A call may ask for a decision after it has started, but any other would be cut short.
        if journal.running > len(self._running & {each.call.place for each in requests}):
            raise InvalidInputError("A turn cannot wait while a step or another call is running.")
        if not self._records_starts:
            for place, call, _ in (request.call for request in requests):
                await self.finish(place, error_result(call, "This call was not run."))
            journal.stop = ConflictError(
                "The turn needs a decision, but cannot wait for one while a process of an earlier "
                "release uses this database. Send it again when they have all been upgraded."
            )
            raise journal.stop
        await journal.store_draft()
        # A call that waits a second time needs a new id, or the first decision would count again.
        seq = journal.size if self._has_waited else self._seq
        round_id = message_id(self._session_id, self._number, seq)
        calls = [
            {
                "id": f"{round_id}-{index}",
                "index": index,
                "call_id": call.id,
                "name": call.name,
                "arguments": call.arguments,
                "kind": kind,
                "by": by,
                "max_chars": max_chars,
            }
            for (index, call, _), kind, by, _, max_chars in sorted(requests, key=_place_of)
        ]
        expires = min(request.expires for request in requests) // timedelta(microseconds=1)
        journal.stop = TurnSuspended({"calls": calls, "expires_at": now() + expires})
        raise journal.stop

    async def run_tools(self, tools: Mapping[str, Tool], at_once: int, context: Any) -> None:
        calls = [call for place, call in self.open.items() if place not in self._running]
        todo = iter(calls)
        requests: list[DecisionRequest] = []
        stops: list[Exception] = []

        async def work() -> None:
            # After a failed commit or a hand-over no further call starts. Running ones may finish.
            while not stops and (call := next(todo, None)):
                await checkpoint_if_cancelled()
                try:
                    if request := await self._handle_call(tools, call, context):
                        requests.append(request)
                except (SessionRuntimeError, TurnSuspended) as stop:
                    stops.append(stop)

        async with anyio.create_task_group() as tasks:
            for _ in range(min(at_once, len(calls))):
                tasks.start_soon(work)
        if stops:
            raise stops[0]
        if requests:
            await self.wait_for(requests)

    async def _handle_call(
        self, tools: Mapping[str, Tool], open_call: OpenCall, host_context: Any
    ) -> DecisionRequest | None:
        """Run the call if that is safe, and commit its result. Or return what it must wait for."""
        place, call, state = open_call
        tool = tools.get(call.name)
        repeatable = tool is not None and tool._repeatable
        if state is CallState.UNKNOWN and not (tool and repeatable and not tool._may_wait):
            return None  # The prompt says that its outcome is unknown.
        if state is CallState.STARTED and not repeatable:
            result = error_result(call, UNKNOWN_OUTCOME)
        elif tool is None:
            known = ", ".join(tools) or "none"
            result = error_result(call, f"There is no such tool. The tools are: {known}.")
        else:
            context = ToolContext(self._journal.key, self._number, call.id, host_context)
            is_new = state is CallState.NOT_STARTED
            if is_new and (request := await tool._request_for(open_call, context)):
                return request
            if ran := await self._run_call(tool, open_call, context):
                await self.finish(place, *ran)
                return None
            result = error_result(call, UNKNOWN_OUTCOME if state in _MAY_HAVE_RUN else NOT_STARTED)
        await self.finish(place, result)
        return None

    async def _run_call(
        self, tool: Tool, open_call: OpenCall, context: ToolContext
    ) -> ToolResult | None:
        """Record the call's start and run it. Return None if a sync tool got no thread."""
        place, call, _ = open_call
        if tool._is_async:
            await self.start(place)
            with within(self._watches.get(place)):
                return await tool._run(call, context)
        with self._services.resources.threads.reserve(context.key) as thread:
            # The start is recorded after the wait, so a later attempt can run a call that waited.
            if not await thread.wait(tool._timeout):
                logger.warning("The tool %s got no thread in %r", call.name, context.key)
                return None
            await self.start(place)
            with within(self._watches.get(place)):
                return await tool._run(call, context, thread)


def _place_of(request: DecisionRequest) -> int:
    return request.call.place


def with_distinct_ids(calls: Sequence[ToolCall]) -> Sequence[ToolCall]:
    """A result names its call by id, so a denial would otherwise settle its approved twin too."""
    if len({call.id for call in calls}) == len(calls):
        return calls
    return [replace(call, id=f"{call.id}_{index}") for index, call in enumerate(calls)]
