"""One run of an Agents SDK agent for each run of a turn, on shallow copies of its agents.

A later attempt starts from the question again. Its models give back the responses that the turn
has kept, and a guardrail on each tool gives back the stored result, until the run has caught up.
So handoffs, filters and `max_turns` come out as they did. The SDK's own `RunState` is never
stored: it holds the whole history, and it loses a call that was cut short.
"""

from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from copy import copy
from dataclasses import replace
from typing import Any, Unpack, get_origin

import agents
from agents import (
    Agent,
    FunctionTool,
    Handoff,
    Model,
    ModelResponse,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    RunResultStreaming,
    RunState,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
)
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.run import DEFAULT_MAX_TURNS
from agents.tool import default_tool_error_function
from openai.types.responses import Response, ResponseCompletedEvent

from runtime import InvalidInputError, PromptMessage, TurnContext
from runtime.adapters.base import Adapter, AdapterOptions
from runtime.adapters.openai_agents import items
from runtime.adapters.openai_agents.models import (
    MODEL_ERRORS,
    ModelInSlot,
    Slots,
    WrappingProvider,
    to_model_error,
)
from runtime.model import ToolCall

_LAST_AGENT = "openai_agents.last_agent"
_NOT_RUN = "This call was not run."
_REASONING = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")
# These run in this process, and have no guardrails through which to give back a stored result.
_UNRECORDABLE = (agents.ApplyPatchTool, agents.ComputerTool, agents.CustomTool)


class OpenAIAgents(Adapter):
    """Runs an OpenAI Agents SDK agent as the body of each turn. See docs/openai-agents.md.

    The turn's `context` is the run's context. A turn begins with the agent that ended the last one.

    Args:
        agent: The agent that a session begins with. Neither it nor any other is changed.
        run_config: As for `Runner.run`.
        hooks: As for `Runner.run`.
        max_turns: The most model calls in one turn, as for `Runner.run`.
        options: `repeatable`, `approval`, `rate_limit`, and the settings of a `Handler`.
    """

    def __init__(
        self,
        agent: Agent[Any],
        *,
        run_config: RunConfig | None = None,
        hooks: RunHooks[Any] | None = None,
        max_turns: int | None = DEFAULT_MAX_TURNS,
        **options: Unpack[AdapterOptions],
    ) -> None:
        if not isinstance(agent, Agent):
            raise InvalidInputError(f"Pass an agents.Agent, not {type(agent).__name__}.")
        if not isinstance(run_config, RunConfig | None):
            raise InvalidInputError("run_config must be an agents.RunConfig.")
        self._agent = agent
        self._config = run_config or RunConfig()
        self._hooks = hooks or RunHooks()
        self._max_turns = max_turns
        reachable = list(_reachable_from(agent, set()))
        for each in reachable:
            for tool in each.tools:
                _check_recordable(tool)
        kind = agent.output_type
        is_type = (isinstance(kind, type) or get_origin(kind)) and kind is not str
        if is_type and all(each.output_type == kind for each in reachable):
            options.setdefault("output", kind)
        options.setdefault("name", "openai-agents")
        super().__init__(**options)

    async def _run(self, turn: TurnContext) -> Any:
        last = turn.kept_before(_LAST_AGENT)
        named = (each for each in _reachable_from(self._agent, set()) if each.name in last)
        try:
            return await _AgentRun(self, turn).run(next(named, self._agent))
        except MODEL_ERRORS as error:
            raise to_model_error(self.name, error) from error


def _reachable_from(agent: Agent[Any], seen: set[int]) -> Iterator[Agent[Any]]:
    seen.add(id(agent))
    yield agent
    for each in agent.handoffs:
        target = each._agent_ref and each._agent_ref() if isinstance(each, Handoff) else each
        if isinstance(target, Agent) and id(target) not in seen:
            yield from _reachable_from(target, seen)


def _check_recordable(tool: agents.Tool) -> None:
    if isinstance(tool, _UNRECORDABLE) or getattr(tool, "executor", None):
        raise InvalidInputError(
            f"The calls of a {type(tool).__name__} cannot be recorded, so they could run twice. "
            "Make it a function tool, or give it to an agent that is used as a tool."
        )


class _AgentRun(RunHooks[Any]):
    def __init__(self, adapter: OpenAIAgents, turn: TurnContext) -> None:
        self.turn = turn
        self._adapter = adapter
        self._slots = Slots(turn, adapter._rate_limit)
        self._copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}
        self._result: RunResultStreaming
        # The rounds that this run has yet to catch up with, and the results of the one it is in.
        past = items.exchanges_of(turn.turns[-1])
        self.to_replay = deque(each for each in past if items.calls_in(each.items))
        self._results: dict[str | None, PromptMessage] = {}
        self._is_replayed = False
        self._holds_text = False
        self._text: list[str] = []
        for name in dir(RunHooks):
            if name.startswith("on_") and name not in vars(_AgentRun):
                setattr(self, name, getattr(adapter._hooks, name))

    async def run(self, first: Agent[Any]) -> Any:
        adapter, turn = self._adapter, self.turn
        config = adapter._config
        config = replace(
            config,
            model=self._join_model(config.model),
            model_provider=WrappingProvider(config.model_provider, self._join_model),
        )
        start: list[Any] | RunState[Any] = await items.input_of(turn)
        while True:
            result = self._result = Runner.run_streamed(
                self._join_agent(first),
                start,
                context=None if isinstance(start, RunState) else turn.context,
                max_turns=adapter._max_turns,
                hooks=self,
                run_config=config,
            )
            async for _ in result.stream_events():
                pass  # The models pass their text on, since events arrive later than hooks.
            if not result.interruptions:
                break
            start = await self._decide(result)
        await self.finish_round()
        self._slots.report_the_rest(result.context_wrapper.usage, adapter.name)
        turn.keep(_LAST_AGENT, result.last_agent.name)
        is_shown = self._text and isinstance(result.final_output, str) and not self._holds_text
        return None if is_shown else result.final_output

    async def _decide(self, result: RunResultStreaming) -> RunState[Any]:
        """Wait for decisions, or let the calls go on to `_give_stored_result`."""
        turn, state, undecided = self.turn, result.to_state(), []
        states = {call.id: call.state for call in turn.calls}
        own = [agent for _, agent in self._copies.values()]
        for item in result.interruptions:
            call_id = item.call_id or ""
            is_known = call_id in self._results or call_id in states
            if not (is_known and any(item.agent is agent for agent in own)):
                raise InvalidInputError(
                    f"The tool {item.name!r} needs approval, but a turn can wait only for the "
                    "function tools of its own agents. For an agent that is used as a tool, pass "
                    "needs_approval to as_tool, or hand off to it."
                )
            if call_id not in self._results:
                if states[call_id] == "not_started":
                    undecided.append(call_id)
                elif states[call_id] == "unknown":
                    await turn.start_call(call_id)  # It may never have been approved, so it ends.
            state.approve(item)
        if undecided:
            await self._finish_from_outputs()
            await self._adapter._wait_for(turn, undecided)
        return state

    # The copies.

    def _join_agent(self, agent: Agent[Any]) -> Agent[Any]:
        if id(agent) in self._copies:
            return self._copies[id(agent)][1]
        joined = copy(agent)

        async def get_all_tools(run_context: RunContextWrapper[Any]) -> list[agents.Tool]:
            return [self._join_tool(tool) for tool in await agent.get_all_tools(run_context)]

        vars(joined).update(
            model=self._join_model(agent.model),
            handoffs=[self._join_handoff(each) for each in agent.handoffs],
            output_type=self.turn.output or agent.output_type,
            get_all_tools=get_all_tools,
        )
        self._copies[id(agent)] = agent, joined
        return joined

    def _join_model(self, model: Any) -> Any:
        """A name is left for the provider, since the SDK chooses default settings by it."""
        return _TurnModel(model, self._slots, self) if isinstance(model, Model) else model

    def _join_handoff(self, target: Agent[Any] | Handoff[Any, Any]) -> Handoff[Any, Any]:
        handoff = copy(target) if isinstance(target, Handoff) else agents.handoff(target)
        invoke = handoff.on_invoke_handoff

        async def on_invoke_handoff(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self._join_agent(await invoke(context, arguments))

        handoff.on_invoke_handoff = on_invoke_handoff
        return handoff

    def _join_tool(self, tool: agents.Tool) -> agents.Tool:
        _check_recordable(tool)
        if isinstance(tool, FunctionTool):
            tool = copy(tool)
            first: ToolInputGuardrail[Any] = ToolInputGuardrail(self._give_stored_result)
            tool.tool_input_guardrails = [first, *(tool.tool_input_guardrails or ())]
        return tool

    # Model calls.

    def replay(self) -> ResponseCompletedEvent:
        output, self._results = self.to_replay.popleft()
        self._is_replayed = True
        fields: Any = {"id": FAKE_RESPONSES_ID, "output": [items.as_output(i) for i in output]}
        return ResponseCompletedEvent(
            type="response.completed", sequence_number=0, response=Response.construct(**fields)
        )

    async def begin_response(self) -> None:
        await self.finish_round()
        await self.turn.end_message()
        self._results, self._is_replayed, self._text = {}, False, []

    def pass_on(self, event: Any) -> None:
        if event.type == "response.output_text.delta":
            self._text.append(event.delta)
            if not self._holds_text:
                self.turn.text(event.delta)
        elif event.type in _REASONING:
            self.turn.reasoning(event.delta)

    async def on_llm_start(self, context: Any, agent: Agent[Any], *args: Any) -> None:
        # Readers get an output only once it is valid, and no guardrail has blocked it.
        is_guarded = agent.output_guardrails or self._adapter._config.output_guardrails
        self._holds_text = bool(is_guarded) or agent.output_type not in (None, str)
        await self._adapter._hooks.on_llm_start(context, agent, *args)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        if not self._is_replayed:
            output: list[Any] = response.to_input_items()
            self.turn.keep(items.RESPONSES, output)
            if calls := items.calls_in(output).values():
                if self._holds_text:
                    self.turn.text("".join(self._text))
                self._text = []
                await self.turn.begin_round(
                    [ToolCall(call["call_id"], call["name"], call["arguments"]) for call in calls]
                )
        await self._adapter._hooks.on_llm_end(context, agent, response)

    # Tool calls.

    async def _give_stored_result(
        self, data: ToolInputGuardrailData
    ) -> ToolGuardrailFunctionOutput:
        call_id = data.context.tool_call_id
        if (stored := self._results.get(call_id)) is None:
            call = next(each for each in self.turn.calls if each.id == call_id)
            may_repeat = call.state != "finished" and call.name in self._adapter._repeatable
            if call.state in ("not_started", "approved") or may_repeat:
                return ToolGuardrailFunctionOutput.allow()
            stored = await self.turn.start_call(call_id)
            assert stored is not None
        output = await items.to_tool_output(self.turn, stored)
        return ToolGuardrailFunctionOutput.reject_content(output)

    async def on_tool_start(self, context: Any, agent: Agent[Any], tool: agents.Tool) -> None:
        await self._adapter._hooks.on_tool_start(context, agent, tool)
        call_id, repeatable = context.tool_call_id, tool.name in self._adapter._repeatable
        if call_id in self._results or await self.turn.start_call(call_id, repeatable=repeatable):
            raise InvalidInputError(f"The agent tried to run a call of {tool.name!r} again.")
        context.run_config = self._config_for(getattr(tool, "_agent_instance", None))

    def _config_for(self, nested: Agent[Any] | None) -> RunConfig:
        """An agent that is used as a tool inherits this, so it takes slots and shows nothing."""
        config = self._adapter._config
        model = config.model
        if model is None and nested and isinstance(nested.model, Model) and not nested.handoffs:
            model = nested.model

        def wrap(inner: Model) -> Model:
            return ModelInSlot(inner, self._slots)

        return replace(
            config,
            model=wrap(model) if isinstance(model, Model) else model,
            model_provider=WrappingProvider(config.model_provider, wrap),
        )

    async def on_tool_end(
        self, context: Any, agent: Agent[Any], tool: agents.Tool, result: object
    ) -> None:
        """The tool's output guardrails have run by now, so nothing that they withhold is stored."""
        failure = default_tool_error_function(context, Exception())
        is_error = isinstance(result, str) and result == failure
        await self.turn.finish_call(
            context.tool_call_id, items.to_result(result), is_error=is_error
        )
        await self._adapter._hooks.on_tool_end(context, agent, tool, result)

    async def _finish_from_outputs(self) -> None:
        """Finish the calls that reached no tool: handoffs, and those that a guardrail refused."""
        ids = {call.id for call in self.turn.calls if call.state != "finished"}
        for item in self._result.new_items if ids else ():
            raw: Any = item.raw_item
            is_handoff = item.type == "handoff_output_item"
            if (is_handoff or item.type == "tool_call_output_item") and raw["call_id"] in ids:
                await self.turn.finish_call(raw["call_id"], raw["output"], is_error=not is_handoff)

    async def finish_round(self) -> None:
        await self._finish_from_outputs()
        for call in self.turn.calls:
            await self.turn.finish_call(call.id, _NOT_RUN, is_error=True)


class _TurnModel(ModelInSlot):
    """The model of an agent that writes the turn's reply."""

    def __init__(self, inner: Model, slots: Slots, run: _AgentRun) -> None:
        super().__init__(inner, slots)
        self._run = run

    async def stream_response(  # type: ignore[override]
        self, instructions: str | None, *args: Any, **options: Any
    ) -> AsyncGenerator[Any, None]:
        run = self._run
        if run.to_replay:
            yield run.replay()
            return
        await run.begin_response()
        instructions = "\n\n".join(filter(None, (instructions, run.turn.system))) or None
        async with aclosing(super().stream_response(instructions, *args, **options)) as stream:
            async for event in stream:
                run.pass_on(event)
                yield event
