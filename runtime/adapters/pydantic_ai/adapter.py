"""One run of a Pydantic AI agent for each run of a turn, joined to it by capabilities.

A later attempt gives the agent a history that ends with the latest round's calls. The agent runs
them all again, and those that have a stored result get that in place of their tool.
"""

from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import astuple
from typing import Any, Unpack, get_origin

from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolDefinition,
    ToolDenied,
    exceptions,
)
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, ReinjectSystemPrompt
from pydantic_ai.messages import (
    AgentStreamEvent,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage, RunUsage

from runtime import InvalidInputError, ModelError, TurnContext, Usage
from runtime.adapters.base import TOOL_FAILED, Adapter, AdapterOptions, joined_turns, model_error
from runtime.adapters.pydantic_ai.messages import content_of, history_of, keep, to_result
from runtime.model import Endpoint, ToolCall

_NOT_RUN = "This call was not run."


class PydanticAI(Adapter):
    """Runs a Pydantic AI agent as the body of each turn. docs/pydantic-ai.md has examples.

    The turn's `context` is the agent's `deps`. If the agent's `output_type` is one type, a reply's
    `output` is of that type.

    Args:
        agent: The agent, which is not changed.
        options: `repeatable`, `approval`, `rate_limit`, and the settings of a `Handler`.
    """

    def __init__(self, agent: AbstractAgent[Any, Any], **options: Unpack[AdapterOptions]) -> None:
        if not isinstance(agent, AbstractAgent):
            raise InvalidInputError(f"Pass a pydantic_ai.Agent, not {type(agent).__name__}.")
        self._agent = agent
        spec = agent.output_type
        kinds = spec if isinstance(spec, Sequence) else [spec]
        kinds = [kind for kind in kinds if kind is not DeferredToolRequests]
        self._own_output: Any = kinds[0] if len(kinds) == 1 else kinds
        is_type = isinstance(self._own_output, type) or get_origin(self._own_output)
        if is_type and self._own_output is not str:
            options.setdefault("output", self._own_output)
        model = agent.model
        options.setdefault("name", model.model_name if isinstance(model, Model) else "pydantic-ai")
        super().__init__(**options)

    async def _run(self, turn: TurnContext) -> Any:
        while True:
            run = _AgentRun(self, turn)
            try:
                return await self._run_agent(turn, run)
            except ModelError as error:
                # The error of a tool's own model says nothing about the session's history.
                if run.has_tool_crashed or not turn.shorten_history(error):
                    raise

    async def _run_agent(self, turn: TurnContext, run: "_AgentRun") -> Any:
        question = (
            None if turn.calls else await content_of(turn, joined_turns(turn)[-1].messages[0])
        )
        usage = RunUsage()
        try:
            result = await self._agent.run(
                question,
                message_history=await history_of(turn),
                instructions=turn.system or None,
                deps=turn.context,
                output_type=None if turn.output == self._own_output else turn.output,
                usage=usage,
                infer_name=False,
                event_stream_handler=run.pass_on,
                # A history holds no system prompt, since the turn that had it leaves the window.
                capabilities=[run, _Innermost(run), ReinjectSystemPrompt()],
            )
        except exceptions.ModelAPIError as error:
            raise _to_model_error(error) from error
        finally:
            run.report_the_rest(usage)
        if isinstance(last := result.all_messages()[-1], ModelRequest):
            await run.take_request(last)  # It answers the call of an output tool.
        return run.reply_of(result.output)


class _AgentRun(AbstractCapability[Any]):
    """It is outermost, so that a tool and the agent's own hooks around it are recorded as one."""

    def __init__(self, adapter: PydanticAI, turn: TurnContext) -> None:
        self.adapter = adapter
        self.turn = turn
        self.output_tools: set[str] = set()
        self.reported = Usage()
        self.has_tool_crashed = False
        self.approved = {call.id for call in turn.calls if call.state == "approved"}
        # The calls that started in this run, and then asked for approval or an answer.
        self._deferred: set[str] = set()
        self._is_resuming = bool(turn.calls)
        self._has_response = False
        # Text may be an output's JSON, which readers get only once it is valid.
        self._holds_text = turn.output is not None or adapter._own_output is not str
        # The text since the latest round, in one list for each response.
        self._texts: list[list[str]] = []

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def pass_on(self, ctx: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
        async for event in events:
            match event:
                case (
                    PartStartEvent(part=TextPart(content=text))
                    | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
                ):
                    self._texts[-1].append(text)
                    if not self._holds_text:
                        self.turn.text(text)
                case (
                    PartStartEvent(part=ThinkingPart(content=thought))
                    | PartDeltaEvent(delta=ThinkingPartDelta(content_delta=str(thought)))
                ):
                    self.turn.reasoning(thought)

    def reply_of(self, output: Any) -> Any:
        """Return None if readers have the reply. A validator may have refused or changed it."""
        if not self._holds_text and len(self._texts) == 1 and isinstance(output, str):
            return None if "".join(self._texts[0]).strip().endswith(output.strip()) else output
        return output

    def report_the_rest(self, total: RunUsage) -> None:
        """Count the calls of the agents that tools ran with `usage=ctx.usage`."""
        rest = (
            a - b for a, b in zip(astuple(_to_usage(total)), astuple(self.reported), strict=True)
        )
        self.turn.report_usage(Usage(*(max(count, 0) for count in rest)), self.adapter.name)

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if Agent.is_model_request_node(node):
            if self._has_response:
                await self.take_request(node.request)
            self._texts.append([])
        elif Agent.is_call_tools_node(node):
            if not self._is_resuming:
                await self._take_response(node.model_response)
            self._has_response, self._is_resuming = True, False
        return node

    async def _take_response(self, response: ModelResponse) -> None:
        keep(self.turn, response)
        calls = [
            ToolCall(call.tool_call_id, call.tool_name, _arguments_of(call))
            for call in response.tool_calls
            if call.tool_name not in self.output_tools
        ]
        if calls:
            if self._holds_text and self._texts:
                self.turn.text("".join(self._texts[-1]))
            self._texts, self.approved, self._deferred = [], set(), set()
            await self.turn.begin_round(calls)

    async def take_request(self, request: ModelRequest) -> None:
        """Finish the calls that reached no tool, such as those with invalid arguments."""
        results = {p.tool_call_id: p for p in request.parts if isinstance(p, ToolReturnPart)}
        for call in self.turn.calls:
            if call.state == "finished":
                continue
            part = results.get(call.id)
            text = part.model_response_str(wrap_if_error=False) if part else _NOT_RUN
            await self.turn.finish_call(
                call.id, text, is_error=not part or part.outcome != "success"
            )
        keep(self.turn, request)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Any,
    ) -> Any:
        turn, call_id = self.turn, call.tool_call_id
        if all(each.id != call_id for each in turn.calls):
            return await handler(args)  # A tool that was recorded is calling another.
        if call_id in self.approved and not ctx.tool_call_approved:
            raise ApprovalRequired  # Otherwise the tool would start only to ask again.
        if call_id not in self._deferred:
            repeatable = call.tool_name in self.adapter._repeatable
            if (stored := await turn.start_call(call_id, repeatable=repeatable)) is not None:
                if stored.is_error:
                    raise exceptions.ToolFailed(stored.text)
                return await content_of(turn, stored)
        try:
            value = await handler(args)
        except (ApprovalRequired, CallDeferred):
            self._deferred.add(call_id)
            raise
        except Exception as error:
            is_told = isinstance(error, _TOLD_TO_THE_MODEL)
            self.has_tool_crashed |= not is_told
            text = str(error) if is_told else TOOL_FAILED
            await turn.finish_call(call_id, text, is_error=True)
            raise
        await turn.finish_call(call_id, to_result(value))
        return value


_TOLD_TO_THE_MODEL = (
    exceptions.ModelRetry,
    exceptions.ToolFailed,
    exceptions.ToolRetryError,
    exceptions.ToolFailedError,
)


class _Innermost(AbstractCapability[Any]):
    """It holds a slot for the request alone, and gets the calls that the agent left undecided."""

    def __init__(self, run: _AgentRun) -> None:
        self._run = run

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_model(self, model: Model) -> Model:
        return _ModelInSlot(model, self._run)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        run, turn = self._run, self._run.turn
        states = {call.id: call.state for call in turn.calls}
        results, approvals, answers = DeferredToolResults(), [], []
        for call in (*requests.approvals, *requests.calls):
            call_id, needs_approval = call.tool_call_id, call in requests.approvals
            # Both have a result, or are given one here, so neither is started.
            if states[call_id] in ("finished", "unknown"):
                stored = await turn.start_call(call_id)
                assert stored is not None
                if needs_approval:
                    results.approvals[call_id] = (
                        ToolDenied(stored.text) if stored.is_error else True
                    )
                elif stored.is_error:
                    results.calls[call_id] = exceptions.ToolFailed(stored.text)
                else:
                    results.calls[call_id] = await content_of(turn, stored)
            elif not needs_approval:
                answers.append(call_id)
            elif call_id in run.approved:
                results.approvals[call_id] = True
            else:
                approvals.append(call_id)
        if approvals or answers:
            await run.adapter._wait_for(turn, approvals, answers)
        return results


class _ModelInSlot(WrapperModel):
    def __init__(self, wrapped: Model, run: _AgentRun) -> None:
        super().__init__(wrapped)
        self._run = run

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        run = self._run
        run.output_tools = {tool.name for tool in model_request_parameters.output_tools}
        endpoint = Endpoint(self.base_url or "", self.model_name)
        async with run.turn.model_slot(endpoint, rate_limit=run.adapter._rate_limit) as slot:
            try:
                async with super().request_stream(
                    messages, model_settings, model_request_parameters, run_context
                ) as stream:
                    is_whole = False
                    try:
                        yield stream
                        is_whole = True
                    finally:
                        run.reported += (usage := _to_usage(stream.usage))
                        # A stream that is cut short may have the usage of its start alone, as
                        # Anthropic's does. The slot estimates it instead.
                        if is_whole or stream.finish_reason is not None:
                            slot.report_usage(usage)
            except exceptions.ModelAPIError as error:
                # The slot must hear of a 429, and the agent's own fallbacks need their own error.
                await slot.__aexit__(ModelError, _to_model_error(error), None)
                raise


def _arguments_of(call: ToolCallPart) -> str:
    return call.args if isinstance(call.args, str) and call.args else call.args_as_json_str()


def _to_usage(usage: RequestUsage | RunUsage) -> Usage:
    return Usage(usage.input_tokens, usage.output_tokens, usage.cache_read_tokens)


# The first that matches counts, since some are subclasses of later ones.
_KINDS = {
    exceptions.ModelRateLimitError: "rate_limit",
    exceptions.ModelQuotaExceededError: "quota",
    exceptions.ModelContextWindowExceededError: "context_length",
    exceptions.ModelAuthenticationError: "auth",
    exceptions.ModelRequestRejectedError: "bad_request",
    exceptions.ModelTimeoutError: "timeout",
    exceptions.ModelRequestTimeout: "timeout",
    exceptions.UnexpectedModelBehavior: "incomplete",
}


def _to_model_error(error: exceptions.ModelAPIError) -> ModelError:
    status = error.status_code if isinstance(error, exceptions.ModelHTTPError) else None
    usual = model_error(error.model_name, status)
    kind = next((kind for each, kind in _KINDS.items() if isinstance(error, each)), usual.kind)
    message = f"The call to {error.model_name} failed with {type(error).__name__}."
    return ModelError(
        str(usual) if status else message, kind=kind, status=status, retry_after=error.retry_after
    )
