"""The adapter's options, and the agent that each turn begins with."""

from dataclasses import replace
from typing import Any, Unpack, get_origin

from agents import Agent, RunConfig, RunHooks
from agents.lifecycle import RunHooksBase
from agents.run import DEFAULT_MAX_TURNS

from runtime import InvalidInputError, TurnContext
from runtime.adapters.base import Adapter, AdapterOptions, has_cut_a_call_short
from runtime.adapters.openai_agents.copies import check_recordable, reachable_from
from runtime.adapters.openai_agents.models import MODEL_ERRORS, Slots
from runtime.adapters.openai_agents.run import AgentRun, RunSettings

_LAST_AGENT = "openai_agents.last_agent"


class OpenAIAgents(Adapter):
    """Runs an OpenAI Agents SDK agent as the body of each turn. See docs/openai-agents.md.

    The turn's `context` is the run's context.

    Args:
        agent: The agent that a session begins with. Neither it nor any other is changed.
        keep_last_agent: Whether a turn begins with the agent that ended the one before.
        run_config: As for `Runner.run`.
        hooks: As for `Runner.run`.
        max_turns: The most model calls in one turn, as for `Runner.run`.
        options: `repeatable`, `approval`, `rate_limit`, and the settings of a `Handler`.
    """

    def __init__(
        self,
        agent: Agent[Any],
        *,
        keep_last_agent: bool = True,
        run_config: RunConfig | None = None,
        hooks: RunHooks[Any] | None = None,
        max_turns: int | None = DEFAULT_MAX_TURNS,
        **options: Unpack[AdapterOptions],
    ) -> None:
        if not isinstance(agent, Agent):
            raise InvalidInputError(f"Pass an agents.Agent, not {type(agent).__name__}.")
        if not isinstance(run_config, RunConfig | None):
            raise InvalidInputError("run_config must be an agents.RunConfig.")
        if not isinstance(hooks, RunHooksBase | None):
            raise InvalidInputError("hooks must be an agents.RunHooks.")
        if max_turns is not None and (type(max_turns) is not int or max_turns < 1):
            raise InvalidInputError("max_turns must be a whole number above 0, or None.")
        reachable = list(reachable_from(agent))
        for each in reachable:
            for tool in each.tools:
                check_recordable(tool)
        kind = agent.output_type
        is_type = (isinstance(kind, type) or get_origin(kind)) and kind is not str
        if is_type and all(each.output_type == kind for each in reachable):
            options.setdefault("output", kind)
        options.setdefault("name", "openai-agents")
        super().__init__(**options)
        self._agent = agent
        self._keeps_last_agent = keep_last_agent
        self._run_settings = RunSettings(
            run_config or RunConfig(),
            hooks or RunHooks(),
            max_turns,
            self._repeatable,
            self._wait_for,
        )

    async def _run(self, turn: TurnContext) -> Any:
        first, settings = await self._first_agent(turn), self._run_settings
        # The SDK runs only the first agent's input guardrails, so a handoff would lift the others.
        if lifted := [g for g in self._agent.input_guardrails if g not in first.input_guardrails]:
            guardrails = [*lifted, *(settings.config.input_guardrails or ())]
            config = replace(settings.config, input_guardrails=guardrails)
            settings = replace(settings, config=config)
        while True:
            slots = Slots(turn, self._rate_limit, self.name)
            try:
                reply, last = await AgentRun(turn, settings, slots).run(first)
            except MODEL_ERRORS as theirs:
                error = slots.error_for(theirs)
                if has_cut_a_call_short(turn) or not turn.shorten_history(error):
                    raise error from theirs
            else:
                turn.keep(_LAST_AGENT, last.name)
                return reply

    async def _first_agent(self, turn: TurnContext) -> Agent[Any]:
        if not (self._keeps_last_agent and self._agent.handoffs):
            return self._agent
        names = await turn.find_kept(_LAST_AGENT)
        return next((a for a in reachable_from(self._agent) if a.name in names), self._agent)
