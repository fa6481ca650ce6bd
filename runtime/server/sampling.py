"""Give one turn the sampling options that its caller asked for."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from runtime import Agent, Fallback, Handler, InvalidInputError

# It is given whatever kind of agent the host has.
Tune = Callable[[Any, Mapping[str, Any]], Agent | Handler]


def with_sampling(agent: Agent | Handler, sampling: Mapping[str, Any]) -> Agent:
    """Copy `agent`, with these fields set on its models. `max_tokens` can only be lowered."""
    if isinstance(agent, Handler):
        raise InvalidInputError(f"This agent cannot honour {', '.join(sampling)}. Leave it out.")
    model = agent.model
    if isinstance(model, Fallback):
        models = [_tuned(each, sampling) for each in model.models]
        return replace(agent, model=replace(model, models=models))
    return replace(agent, model=_tuned(model, sampling))


def _tuned(model: Any, sampling: Mapping[str, Any]) -> Any:
    known = {each.name for each in fields(model) if each.init} if is_dataclass(model) else set()
    if unknown := sorted(sampling.keys() - known):
        raise InvalidInputError(f"This model cannot honour {', '.join(unknown)}. Leave it out.")
    changes = dict(sampling)
    if "max_tokens" in changes and model.max_tokens:
        changes["max_tokens"] = min(changes["max_tokens"], model.max_tokens)
    return replace(model, **changes)


def model_name(agent: Agent | Handler) -> str:
    if isinstance(agent, Handler):
        return agent.name
    model = agent.model.models[0] if isinstance(agent.model, Fallback) else agent.model
    return model.endpoint.model
