"""The `TurnContext` that a run gives to its body, and the reply that is made of what the body did.

This file checks what a body passes, and builds prompts. The rest is in journal.py (rows and text),
rounds.py (tool calls), steps.py and model_slots.py.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Literal, NoReturn

from runtime.agent.agent import AnyAgent, Handler, may_wait
from runtime.agent.approval import DEFAULT_EXPIRY, Approval, DecisionRequest
from runtime.agent.attachments import charge_for_files
from runtime.agent.body import ModelSlot, PromptTurn, RoundCall
from runtime.agent.caller import ReplySink
from runtime.agent.loop import run_tool_loop
from runtime.agent.results import result_text
from runtime.agent.tool import error_result, to_result
from runtime.errors import ErrorKind, InvalidInputError, ModelError, too_long
from runtime.memory.cleaning import UNKNOWN_OUTCOME
from runtime.memory.composer import Composer
from runtime.sessions.handler_files import HandlerFiles
from runtime.sessions.journal import TurnJournal
from runtime.sessions.model_slots import Target, TurnSlot, TurnSlots
from runtime.sessions.request import TurnRequest
from runtime.sessions.rounds import ToolRounds, with_distinct_ids
from runtime.sessions.services import Services
from runtime.sessions.steps import TurnSteps
from runtime.storage.live_turns import read_live
from runtime.validation import check_count, mend_surrogates
from runtime.values.charges import Purpose
from runtime.values.fallback import Fallback
from runtime.values.keys import check_part
from runtime.values.limits import RateLimit
from runtime.values.messages import (
    NO_USAGE,
    AttachmentRef,
    PromptMessage,
    Role,
    ToolCall,
    Usage,
    is_empty,
    last_said,
)
from runtime.values.model import Completion, Endpoint, Model
from runtime.values.progress import CallState, Progress, past_of, progress_of
from runtime.values.records import Fit, PastTurn, SessionRecord, StoredTurn, TurnRecord

logger = logging.getLogger("runtime")

_NO_PROGRESS = Progress()
_NO_TEXT = PromptMessage(Role.ASSISTANT, "")
_MAX_ANSWER_CHARS = 20_000
_PAGE = 100


class RunningTurn:
    """`earlier` is the turn as stored, if an earlier run got past its question.

    `TurnContext` documents the members that a body may use.
    """

    def __init__(
        self,
        services: Services,
        session: SessionRecord,
        record: TurnRecord,
        request: TurnRequest,
        agent: AnyAgent,
        context: Any,
        earlier: StoredTurn | None,
        past: Sequence[PastTurn],
        composer: Composer,
        journal: TurnJournal,
    ) -> None:
        self.key = session.key
        self.number = record.number
        self.question = request.question.text
        self.author = request.question.author
        self.context = context
        self.journal = journal
        self.typed_output = request.output_for(agent)
        self._services = services
        self._session = session
        self._agent = agent
        self._earlier = earlier
        self._past = past
        self._composer = composer
        self._caller = services.caller_for(session.key, session, request.priority, Purpose.TURN)
        self._slots = TurnSlots(self._caller, journal)
        self._files: HandlerFiles | None = None
        self._rounds = ToolRounds(
            services,
            journal,
            session.id,
            record.number,
            progress_of(earlier) if earlier else _NO_PROGRESS,
            record.resume is not None or (services.peers.know_format_2 and may_wait(agent)),
        )
        # The answer of the latest `ask`, as long as it is exactly the text that was written.
        self._answer: Completion | None = None
        self._is_asking = False
        # Whether the body is trying the history that `shorten_history` left.
        self._has_shortened = False
        # The text of a typed reply, which is shown only once it is valid.
        self._unchecked: list[str] = []
        self._unchecked_chars = 0

    # What the run uses.

    async def run_body(self) -> Completion:
        """Call the agent's body, and return its reply."""
        agent, journal = self._agent, self.journal
        try:
            value = None
            try:
                if isinstance(agent, Handler):
                    value = await agent.body(self)
                else:
                    await run_tool_loop(agent, self)
            except SystemExit as error:
                raise RuntimeError("The handler tried to end the process.") from error
            except Exception:
                # A framework may have wrapped the reason why the body had to end.
                if journal.stop is None:
                    raise
            journal.check_open()
            if self._has_shortened:
                self._composer.healing.succeeded()
            return await self._reply(value)
        finally:
            journal.close()
            self._rounds.close()
            if self._files is not None:
                self._files.release()
            await self._slots.release_all()

    async def _reply(self, value: object) -> Completion:
        journal = self.journal
        if value is None and self._answer is not None and not self._answer.message.tool_calls:
            return self._answer
        await journal.wait_for_rows()
        if self.typed_output is not None:
            text = self.typed_output.check(value, "".join(self._unchecked))
        elif value is not None and (returned := result_text(value)) is None:
            raise InvalidInputError(f"A {type(value).__name__} has no text to reply with.")
        else:
            text = "" if value is None else returned or ""
        if text and text != (draft := journal.log.draft() or _NO_TEXT).text:
            if draft.text:
                await journal.store_draft()
            journal.write(text, is_reasoning=False)
        message = journal.log.draft() or _NO_TEXT
        if is_empty(message) and not last_said(journal.transcript):
            raise ModelError(
                "The handler gave no reply. Call turn.text(), or return the reply.",
                kind=ErrorKind.INCOMPLETE,
                retryable=False,
            )
        return Completion(message, "stop", NO_USAGE)

    @property
    def fit(self) -> Fit | None:
        return self._composer.healing.fit

    @property
    def only_awaits_slots(self) -> bool:
        """Whether stopping now would cut nothing short."""
        is_waiting = self._slots.waiting or (self._is_asking and self.journal.log.awaits_slot)
        return bool(is_waiting) and not (self._slots.held or self.journal.running)

    # The prompt.

    @property
    def output(self) -> Any:
        return self.typed_output.kind if self.typed_output else None

    @property
    def messages(self) -> Sequence[PromptMessage]:
        return self._composer.compose(self.journal.transcript).messages

    @property
    def system(self) -> str:
        return self._composer.system_for(self.journal.transcript)

    @property
    def turns(self) -> Sequence[PromptTurn]:
        *past, current = self._composer.by_turn(self.journal.transcript, self.number)
        kept = {turn.number: turn.kept for turn in self._past}
        messages = list(current.messages)
        if open_ids := {each.call.id for each in self._rounds.open.values()}:
            last = max(at for at, message in enumerate(messages) if message.tool_calls)
            messages[last:] = [m for m in messages[last:] if m.tool_call_id not in open_ids]
        return [
            *(PromptTurn(t.number, t.messages, () if t.withheld else kept[t.number]) for t in past),
            PromptTurn(self.number, messages, self.journal.kept),
        ]

    async def attachment(self, ref: AttachmentRef) -> bytes | None:
        self.journal.check_open()
        # Slots are bounded too, and those who hold the places may be waiting for this slot.
        if self._slots.held:
            return await self._caller.read_blob(ref.id)
        self._files = self._files or HandlerFiles(self._caller)
        return await self._files.read(ref)

    def shorten_history(self, error: ModelError) -> bool:
        self._check_not_asking()
        if not isinstance(error, ModelError):
            raise InvalidInputError("Pass the ModelError with which the prompt was refused.")
        journal = self.journal
        has_written = journal.log.draft() is not None or bool(self._unchecked)
        self._has_shortened = not has_written and self._composer.shrink(error)
        if self._has_shortened:
            logger.warning("Turn %d of %r tries less history: %s", self.number, self.key, error)
            journal.kept = journal.stored_values
        return self._has_shortened

    # The reply.

    def text(self, piece: str) -> None:
        if not self._may_write(piece):
            return
        if self.typed_output is None:
            self.journal.write(piece, is_reasoning=False)
            return
        self._unchecked_chars += len(piece)
        if self._unchecked_chars > self.journal.log.max_bytes:
            raise too_long(self.journal.log.max_bytes)
        self._unchecked.append(piece)

    def reasoning(self, piece: str) -> None:
        if self._may_write(piece):
            self.journal.write(piece, is_reasoning=True)

    async def end_message(self) -> None:
        self._check_not_asking()
        self._rounds.check_finished()
        self._answer = None
        self._show_unchecked_text()
        await self.journal.wait_for_rows()
        await self.journal.store_draft()

    def _may_write(self, piece: str) -> bool:
        self._check_not_asking()
        if not isinstance(piece, str):
            raise InvalidInputError(f"A piece of a reply is a str, not {type(piece).__name__}.")
        if piece:
            self._answer = None
        return bool(piece)

    def _check_not_asking(self) -> None:
        self.journal.check_open()
        if self._is_asking:
            raise InvalidInputError("`ask` is writing the reply. Wait for it to return.")

    def _show_unchecked_text(self) -> None:
        """Text before a tool call is commentary, and not the typed reply."""
        if self._unchecked:
            self.journal.write("".join(self._unchecked), is_reasoning=False)
            self._unchecked.clear()

    # Model calls.

    async def ask(self, model: Model | Fallback) -> Completion:
        journal = self.journal
        self._check_not_asking()
        if self._slots.is_inside_one:
            raise InvalidInputError("`ask` takes its own slot. Call it outside `model_slot`.")
        self._rounds.check_finished()
        journal.begin_step()
        self._show_unchecked_text()
        self._answer, self._is_asking = None, True
        try:
            await journal.wait_for_rows()
            await journal.store_draft()
            self._slots.give_way_if_asked()
            journal.begin_message()
            if self.typed_output is None:
                self._answer = await self._ask_and_heal(model, (), journal.log)
            else:
                ask = partial(self._ask_and_heal, model)
                self._answer = await self.typed_output.ask(ask, journal.log)
        finally:
            self._is_asking = False
        return self._answer

    async def _ask_and_heal(
        self, model: Model | Fallback, more: Sequence[PromptMessage], sink: ReplySink
    ) -> Completion:
        composer, caller, journal = self._composer, self._caller, self.journal
        if self.typed_output is None and last_said(journal.transcript):
            # A model that said its piece beside a tool call may have nothing to add.
            caller = replace(caller, accepts_silence=True)
        while True:
            prompt = composer.compose([*journal.transcript, *more])
            try:
                completion = await caller.ask(model, prompt, sink)
            except ModelError as error:
                if sink.shown or not composer.shrink(error):
                    raise
                logger.warning("Turn %d of %r tries less history: %s", self.number, self.key, error)
            else:
                composer.healing.succeeded()
                journal.unstored_usage += completion.usage
                return completion

    def model_slot(
        self,
        model: str | Endpoint | None = None,
        *,
        rate_limit: RateLimit | None = None,
        tokens: int | None = None,
    ) -> ModelSlot:
        if model is None and isinstance(self._agent, Handler):
            model = self._agent.name
        if not isinstance(model, str | Endpoint):
            raise InvalidInputError("model must be a model's name, or an Endpoint.")
        if rate_limit is not None and not isinstance(rate_limit, RateLimit):
            raise InvalidInputError("rate_limit must be a RateLimit.")
        check_count("tokens", tokens)
        prompt = None
        if tokens is None:
            prompt = self._composer.compose(self.journal.transcript)
            tokens = self._composer.text_tokens_for(self.journal.transcript)
            tokens += charge_for_files(prompt.messages)
        endpoint = Endpoint("", model) if isinstance(model, str) else model
        return TurnSlot(self._slots, Target(endpoint, rate_limit), tokens, prompt)

    def report_usage(self, usage: Usage, model: str) -> None:
        self._slots.report_usage(usage, model)

    # Steps and private state.

    async def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, repeatable: bool = False
    ) -> Any:
        self.journal.check_open()
        name = check_part("A step's name", name)
        if not callable(function):
            raise InvalidInputError("Pass a step its function and arguments: step(name, f, *args).")
        return await self._steps.run(name, partial(function, *args), repeatable)

    @cached_property
    def _steps(self) -> TurnSteps:
        return TurnSteps(self._services, self.journal, self._earlier)

    def keep(self, name: str, value: Any) -> None:
        journal = self.journal
        journal.check_open()
        name = check_part("A kept value's name", name)
        journal.kept += ((name, journal.encode_private("A kept value", value)),)

    async def flush(self) -> None:
        self.journal.check_open()
        if self.journal.kept != self.journal.stored_values:
            await self.journal.add(None)

    def kept(self, name: str) -> list[Any]:
        return PromptTurn(self.number, (), self.journal.kept).kept(name)

    async def find_kept(self, name: str) -> list[Any]:
        found, session = _latest_kept(self._past, name), self._session
        last = (self._past[0].number if self._past else self.number) - 1
        while last > 0 and not found:
            reader, first = self._services.turn_reads.of(self.key), max(last - _PAGE + 1, 1)
            page = await read_live(reader, session.id, session.replaced, first, last)
            found, last = _latest_kept([past_of(turn) for turn in page], name), first - 1
        return found

    # Tool calls.

    @property
    def rounds(self) -> int:
        return self._rounds.count

    @property
    def calls(self) -> Sequence[RoundCall]:
        return self._rounds.calls()

    async def begin_round(self, calls: Sequence[ToolCall]) -> None:
        await self.journal.wait_for_rows()
        self._check_not_asking()
        self._rounds.check_finished()
        calls = _check_calls(calls)
        if may_wait(self._agent):
            calls = with_distinct_ids(calls)
        self._show_unchecked_text()
        answer, self._answer = self._answer, None
        message = answer.message if answer else self.journal.log.draft() or _NO_TEXT
        await self._rounds.begin(replace(message, tool_calls=tuple(calls)))

    async def run_tools(self) -> None:
        if self._rounds.open:
            self._check_not_asking()
            agent = self._agent
            await self._rounds.run_tools(agent._toolbox, agent.max_parallel_tools, self.context)

    async def start_call(self, call_id: str, *, repeatable: bool = False) -> PromptMessage | None:
        self._check_not_asking()
        rounds = self._rounds
        place = rounds.place_of(call_id)
        if place in rounds.open:
            if repeatable or not rounds.may_have_run(place):
                await rounds.start(place)
                return None
            await rounds.finish(place, error_result(rounds.open[place].call, UNKNOWN_OUTCOME))
        await self.journal.wait_for_rows()
        return rounds.calls()[place].result

    async def finish_call(self, call_id: str, result: Any, *, is_error: bool = False) -> None:
        self._check_not_asking()
        if (place := self._rounds.place_of(call_id)) in self._rounds.open:
            limit = self._services.limits.max_message_bytes
            message, attachments = to_result(call_id, result, limit, bool(is_error))
            await self._rounds.finish(place, message, attachments)

    async def wait_for(
        self,
        *,
        approvals: Sequence[str] = (),
        answers: Sequence[str] = (),
        by: Literal["host", "user"] = "host",
        expires: timedelta = DEFAULT_EXPIRY,
    ) -> NoReturn:
        self._check_not_asking()
        Approval(by=by, expires=expires)  # It checks both.
        if isinstance(approvals, str) or isinstance(answers, str) or not (approvals or answers):
            raise InvalidInputError("Pass a list of calls' ids as `approvals`, `answers` or both.")
        requests = []
        for call_id in dict.fromkeys((*approvals, *answers)):
            call = self._rounds.open.get(self._rounds.place_of(call_id))
            if call is None or call.state is CallState.UNKNOWN:
                raise InvalidInputError(
                    f"The call {call_id!r:.80} is finished or may have run, so it cannot wait."
                )
            request = DecisionRequest(call, "approval", by, expires, _MAX_ANSWER_CHARS)
            is_answer = call_id not in approvals
            requests.append(request._replace(kind="answer", by="user") if is_answer else request)
        self._show_unchecked_text()
        await self._rounds.wait_for(requests)


def _latest_kept(turns: Sequence[PastTurn], name: str) -> list[Any]:
    found = (PromptTurn(turn.number, (), turn.kept).kept(name) for turn in reversed(turns))
    return next(filter(None, found), [])


def _check_calls(calls: Sequence[ToolCall]) -> Sequence[ToolCall]:
    if not (isinstance(calls, list | tuple) and calls and all(map(_is_call, calls))):
        raise InvalidInputError(
            "A round needs a list of ToolCall(id, name, arguments), each of three strings."
        )
    return [ToolCall(*map(mend_surrogates, (c.id, c.name, c.arguments))) for c in calls]


def _is_call(call: object) -> bool:
    return isinstance(call, ToolCall) and all(
        isinstance(each, str) for each in (call.id, call.name, call.arguments)
    )
