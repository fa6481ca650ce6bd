"""One run of an Agents SDK agent for each run of a turn.

A later attempt starts from the question again. Its models give back the responses that the turn
has kept, and a guardrail on each tool gives back the stored result, until the run has caught up.
So handoffs and their filters come out as they did. The SDK's own `RunState` is never stored: it
holds the whole history, and it loses a call that was cut short.
"""

from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from inspect import isawaitable
from typing import Any

from agents import (
    Agent,
    Model,
    ModelResponse,
    RunConfig,
    RunHooks,
    Runner,
    RunResultStreaming,
    RunState,
    Tool,
    ToolErrorFormatterArgs,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
)
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.tool import default_tool_error_function
from openai.types.responses import Response, ResponseCompletedEvent

from runtime import InvalidInputError, PromptMessage, TurnContext
from runtime.adapters.openai_agents import items
from runtime.adapters.openai_agents.copies import AgentCopies
from runtime.adapters.openai_agents.models import ModelInSlot, Slots, with_models
from runtime.model import ToolCall

_NOT_RUN = "This call was not run."
_REASONING = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")

_Stream = Callable[..., AsyncGenerator[Any, None]]


@dataclass(frozen=True, slots=True)
class RunSettings:
    config: RunConfig
    hooks: RunHooks[Any]
    max_turns: int | None
    repeatable: Collection[str]
    wait_for_approvals: Callable[[TurnContext, Sequence[str]], Awaitable[None]]


class AgentRun(RunHooks[Any]):
    """Records the run from its hooks, and passes each of them on to the user's."""

    def __init__(self, turn: TurnContext, settings: RunSettings, slots: Slots) -> None:
        self._turn = turn
        self._settings = settings
        self._slots = slots
        guardrail: ToolInputGuardrail[Any] = ToolInputGuardrail(self._give_stored_result)
        self._copies = AgentCopies(self._wrap_model, guardrail, self._finish_handoff, turn.output)
        self._past_ids = items.PastCallIds()
        self._result: RunResultStreaming
        # The rounds that this run has yet to catch up with, and the results of the one it is in.
        past = items.exchanges_of(turn.turns[-1])
        self._to_replay = deque(each for each in past if items.calls_in(each.items))
        self._results: dict[str | None, PromptMessage] = {}
        self._is_replayed = False
        # The text of the latest response, and whether readers must wait for it.
        self._text: list[str] = []
        self._holds_text = False
        for name in dir(RunHooks):
            if name.startswith("on_") and name not in vars(AgentRun):
                setattr(self, name, getattr(settings.hooks, name))

    async def run(self, first: Agent[Any]) -> tuple[Any, Agent[Any]]:
        """Return the reply, or None if readers have it already, and the agent that gave it."""
        turn, max_turns = self._turn, self._settings.max_turns
        config = with_models(self._settings.config, self._wrap_model)
        if self._to_replay:
            # A recorded call may name a tool that is gone, and would fail every attempt.
            config.tool_not_found_behavior = "return_error_to_model"
            config.tool_error_formatter = self._format_tool_error
            # A caller's retry begins the count again, as it does for an `Agent`.
            max_turns = max_turns and max_turns + max(len(self._to_replay) - turn.rounds, 0)
        start: list[Any] | RunState[Any] = await items.input_of(turn, self._past_ids)
        while True:
            result = self._result = Runner.run_streamed(
                self._copies.of(first),
                start,
                context=None if isinstance(start, RunState) else turn.context,
                max_turns=max_turns,
                hooks=self,
                run_config=config,
            )
            try:
                async for _ in result.stream_events():
                    pass  # The models pass their text on, since events arrive later than hooks.
            finally:
                self._slots.report_the_rest(result.context_wrapper.usage)
            if not result.interruptions:
                break
            start = await self._decide(result)
        await self._finish_round()
        is_shown = self._text and isinstance(result.final_output, str) and not self._holds_text
        return None if is_shown else result.final_output, result.last_agent

    async def _decide(self, result: RunResultStreaming) -> RunState[Any]:
        """Wait for decisions, or let the calls go on. A denial is just a stored result."""
        turn, state, undecided = self._turn, result.to_state(), []
        states = {call.id: call.state for call in turn.calls}
        for item in result.interruptions:
            call_id = item.call_id or ""
            if item.agent not in self._copies or call_id not in {*self._results, *states}:
                raise InvalidInputError(
                    f"The tool {item.name!r} needs approval, but a turn can wait only for the "
                    "function tools of its own agents. For an agent that is used as a tool, pass "
                    "needs_approval to as_tool, or hand off to it. For a HostedMCPTool, pass "
                    "on_approval_request."
                )
            if call_id not in self._results:
                if states[call_id] == "not_started":
                    undecided.append(call_id)
                elif states[call_id] == "unknown":
                    await turn.start_call(call_id)  # It may never have been approved, so it ends.
            state.approve(item)
        if undecided:
            await self._finish_refused_calls()
            await self._settings.wait_for_approvals(turn, undecided)
        return state

    # Model calls.

    def _wrap_model(self, model: Model) -> Model:
        return _ReplyingModel(model, self._slots, self._respond)

    async def _respond(
        self, ask: _Stream, instructions: str | None, history: Any, *args: Any, **options: Any
    ) -> AsyncGenerator[Any, None]:
        """Replay the next stored response. If there is none, ask, and show what comes."""
        turn = self._turn
        self._is_replayed, self._text = bool(self._to_replay), []
        if self._is_replayed:
            output, self._results = self._to_replay.popleft()
            fields: Any = {"id": FAKE_RESPONSES_ID, "output": [items.as_output(i) for i in output]}
            yield ResponseCompletedEvent(
                type="response.completed", sequence_number=0, response=Response.construct(**fields)
            )
            return
        await self._finish_round()
        await turn.end_message()
        self._results = {}
        instructions = "\n\n".join(filter(None, (instructions, turn.system))) or None
        history = self._past_ids.restore(history)
        async with aclosing(ask(instructions, history, *args, **options)) as stream:
            async for event in stream:
                if event.type == "response.output_text.delta":
                    self._text.append(event.delta)
                    if not self._holds_text:
                        turn.text(event.delta)
                elif event.type in _REASONING:
                    turn.reasoning(event.delta)
                yield event

    async def on_llm_start(self, context: Any, agent: Agent[Any], *args: Any) -> None:
        # Readers get an output only once it is valid, and no guardrail has blocked it.
        is_guarded = agent.output_guardrails or self._settings.config.output_guardrails
        self._holds_text = bool(is_guarded) or agent.output_type not in (None, str)
        await self._settings.hooks.on_llm_start(context, agent, *args)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        if not self._is_replayed:
            output: list[Any] = response.to_input_items()
            self._turn.keep(items.RESPONSES, output)
            if calls := items.calls_in(output).values():
                if self._holds_text:
                    self._turn.text("".join(self._text))
                self._text = []
                await self._turn.begin_round(
                    [ToolCall(call["call_id"], call["name"], call["arguments"]) for call in calls]
                )
        await self._settings.hooks.on_llm_end(context, agent, response)

    # Tool calls.

    async def _stored_result(self, call_id: str) -> PromptMessage | None:
        """Return the result of a call that must not run."""
        if call_id in self._results:
            return self._results[call_id]
        call = next(each for each in self._turn.calls if each.id == call_id)
        may_repeat = call.state != "finished" and call.name in self._settings.repeatable
        if call.state in ("not_started", "approved") or may_repeat:
            return None
        return await self._turn.start_call(call_id)

    async def _give_stored_result(
        self, data: ToolInputGuardrailData
    ) -> ToolGuardrailFunctionOutput:
        if (stored := await self._stored_result(data.context.tool_call_id)) is None:
            return ToolGuardrailFunctionOutput.allow()
        output = await items.to_tool_output(self._turn, stored)
        return ToolGuardrailFunctionOutput.reject_content(output)

    async def _format_tool_error(self, error: ToolErrorFormatterArgs[Any]) -> str | None:
        """A call that ran keeps its result, though its tool has since been removed or disabled."""
        is_gone = error.kind == "tool_not_found"
        if is_gone and (stored := await self._stored_result(error.call_id)):
            return stored.text
        formatter = self._settings.config.tool_error_formatter
        text = formatter(error) if formatter else None
        return await text if isawaitable(text) else text

    async def on_tool_start(self, context: Any, agent: Agent[Any], tool: Tool) -> None:
        await self._settings.hooks.on_tool_start(context, agent, tool)
        call_id, repeatable = context.tool_call_id, tool.name in self._settings.repeatable
        if call_id in self._results or await self._turn.start_call(call_id, repeatable=repeatable):
            raise InvalidInputError(f"The agent tried to run a call of {tool.name!r} again.")
        context.run_config = self._config_inside(tool)

    def _config_inside(self, tool: Tool) -> RunConfig:
        """An agent that is used as a tool inherits this, so it takes slots and shows nothing."""
        config, nested = self._settings.config, _agent_of(tool)
        # A config's model is that of every agent under it, so it can stand in for one alone.
        is_alone = nested and not nested.handoffs and not any(map(_agent_of, nested.tools))
        if config.model is None and nested and is_alone and isinstance(nested.model, Model):
            config = replace(config, model=nested.model)
        return with_models(config, partial(ModelInSlot, slots=self._slots))

    async def on_tool_end(self, context: Any, agent: Agent[Any], tool: Tool, result: Any) -> None:
        """The tool's output guardrails have run by now, so nothing that they withhold is stored."""
        failure = default_tool_error_function(context, Exception())
        is_error = isinstance(result, str) and result == failure
        stored = items.to_result(tool, result)
        await self._turn.finish_call(context.tool_call_id, stored, is_error=is_error)
        await self._settings.hooks.on_tool_end(context, agent, tool, result)

    async def _finish_handoff(self, name: str, result: str) -> None:
        """The SDK follows only the first handoff of a round."""
        if not self._to_replay:  # Otherwise the turn's calls are those of a later round.
            call = next(each for each in self._turn.calls if each.name == name)
            await self._turn.finish_call(call.id, result)

    async def _finish_refused_calls(self) -> None:
        """Finish the calls that the SDK answered without a tool, as it does for a guardrail."""
        ids = {call.id for call in self._turn.calls if call.state != "finished"}
        for item in self._result.new_items if ids else ():
            raw: Any = item.raw_item
            if item.type == "tool_call_output_item" and raw.get("call_id") in ids:
                await self._turn.finish_call(raw["call_id"], raw["output"], is_error=True)

    async def _finish_round(self) -> None:
        await self._finish_refused_calls()
        for call in self._turn.calls:
            await self._turn.finish_call(call.id, _NOT_RUN, is_error=True)


def _agent_of(tool: Tool) -> Agent[Any] | None:
    return getattr(tool, "_agent_instance", None)


class _ReplyingModel(ModelInSlot):
    """The model of an agent that writes the turn's reply."""

    def __init__(self, inner: Model, slots: Slots, respond: _Stream) -> None:
        super().__init__(inner, slots)
        self._respond = respond

    def stream_response(self, *args: Any, **options: Any) -> AsyncGenerator[Any, None]:
        return self._respond(super().stream_response, *args, **options)
