"""The `TurnContext` that a run gives to its body: model calls, and steps that are committed."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

from runtime.agent.body import DecisionRequest, TurnSuspended
from runtime.agent.caller import ReplySink
from runtime.agent.output import TypedOutput
from runtime.agent.tool import error_result
from runtime.errors import ConflictError, InvalidInputError, ModelError
from runtime.memory.composer import Composer
from runtime.sessions.log import TurnLog
from runtime.sessions.request import TurnRequest
from runtime.sessions.services import Services
from runtime.sessions.writer import TurnWriter
from runtime.storage.writes import AddStep
from runtime.values.attachments import Attachment, Blobs, attach, blobs_of, check_attachments
from runtime.values.fallback import Fallback
from runtime.values.messages import NO_USAGE, PromptMessage, last_said
from runtime.values.model import Completion, Model
from runtime.values.progress import CallState, Note, NoteKind, OpenCall, Progress, progress_of
from runtime.values.records import Fit, SessionRecord, StoredTurn, TurnRecord, message_id, now

logger = logging.getLogger("runtime")

_NO_PROGRESS = Progress()


class RunningTurn:
    """`earlier` is the turn as stored, if an earlier run got past its question."""

    def __init__(
        self,
        services: Services,
        session: SessionRecord,
        record: TurnRecord,
        request: TurnRequest,
        context: Any,
        earlier: StoredTurn | None,
        composer: Composer,
        log: TurnLog,
        writer: TurnWriter,
        records_starts: bool,
        output: TypedOutput | None,
    ) -> None:
        assert record.claim is not None
        self.key = session.key
        self.number = record.number
        self.context = context
        self.threads = services.resources.threads
        self.progress = progress_of(earlier) if earlier else _NO_PROGRESS
        self.messages = [row.content for row in earlier.messages] if earlier else [request.question]
        # It goes into the next step's commit, or else into the run's last.
        self.unstored_usage = NO_USAGE
        self.output = output
        self._services = services
        self._writer = writer
        self._caller = services.caller_for(session.key, session.id, request.priority)
        self._session_id = session.id
        self._claim = record.claim
        self._composer = composer
        self._log = log
        self._attempt = record.attempt
        # The turn's rows, counting those that are on their way.
        self._size = record.size
        self._round_seq = self.progress.round_seq
        self._records_starts = records_starts
        self._is_handing_over = False

    @property
    def fit(self) -> Fit | None:
        return self._composer.healing.fit

    async def ask(self, model: Model | Fallback) -> Completion:
        self._begin_step()
        self._log.begin(self._attempt, self._size)
        if self.output is not None:
            return await self.output.ask(partial(self._ask_and_heal, model), self._log)
        return await self._ask_and_heal(model, (), self._log)

    async def _ask_and_heal(
        self, model: Model | Fallback, more: Sequence[PromptMessage], sink: ReplySink
    ) -> Completion:
        composer, caller = self._composer, self._caller
        if self.output is None and last_said(self.messages):
            # A model that said its piece beside a tool call may have nothing to add.
            caller = replace(caller, accepts_silence=True)
        while True:
            prompt = composer.compose([*self.messages, *more])
            try:
                completion = await caller.ask(model, prompt, sink)
            except ModelError as error:
                if sink.shown or not composer.shrink(error):
                    raise
                logger.warning("Turn %d of %r tries less history: %s", self.number, self.key, error)
            else:
                composer.healing.succeeded()
                self.unstored_usage += completion.usage
                return completion

    async def commit(self, message: PromptMessage, attachments: Sequence[Attachment] = ()) -> None:
        # The text is now this step's, and a cancellation must not store it again.
        self._log.seal()
        is_round = self._records_starts and message.tool_calls
        message, blobs = self._attach(message, attachments) if attachments else (message, None)
        await self._add_step(message, Note(NoteKind.ROUND, {}) if is_round else None, blobs)

    def _attach(
        self, result: PromptMessage, attachments: Sequence[Attachment]
    ) -> tuple[PromptMessage, Blobs | None]:
        try:
            check_attachments(attachments, self._services.limits)
            self._services.peers.check_may_store_attachments()
        except (InvalidInputError, ConflictError) as error:
            # The tool has run, so the rest of its result must not be lost.
            logger.warning("A tool's attachments were left out in %r: %s", self.key, error)
            return replace(result, text=f"{result.text}\n[Its files were left out. {error}]"), None
        return attach(result, attachments), blobs_of(attachments)

    async def start_call(self, call: OpenCall) -> None:
        self._begin_step()
        if self._records_starts or call.state is CallState.APPROVED:
            await self._add_step(None, Note(NoteKind.START, {"index": call.place}))

    async def wait_for(self, requests: Sequence[DecisionRequest]) -> NoReturn:
        if not self._records_starts:
            for request in requests:
                await self.commit(error_result(request.call.call, "This call was not run."))
            raise ConflictError(
                "The turn needs a decision, but cannot wait for one while a process of an earlier "
                "release uses this database. Send it again when they have all been upgraded."
            )
        round_id = message_id(self._session_id, self.number, self._round_seq)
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
            for (index, call, _), kind, by, _, max_chars in requests
        ]
        expires = min(request.expires for request in requests) // timedelta(microseconds=1)
        raise TurnSuspended({"calls": calls, "expires_at": now() + expires})

    def hand_over_after_step(self) -> None:
        self._is_handing_over = True

    def _begin_step(self) -> None:
        if self._is_handing_over:
            raise TurnSuspended

    async def _add_step(
        self, message: PromptMessage | None, note: Note | None, blobs: Blobs | None = None
    ) -> None:
        step = AddStep(
            self.key,
            self._claim,
            self._size,
            message,
            self.unstored_usage,
            now(),
            note,
            blobs=blobs,
        )
        self._size += (message is not None) + (note is not None)
        self.unstored_usage = NO_USAGE
        await self._writer.store_step(step, self._publish)

    def _publish(self, step: AddStep) -> None:
        if (message := step.message) is None:
            return
        self.messages.append(message)
        if message.tool_calls:
            self._round_seq = step.seq
            self._log.add_calls(message.tool_calls)
        else:
            self._log.add_message(self._attempt, step.seq, message)
