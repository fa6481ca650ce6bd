"""Tools that come with a request, and that its sender runs."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

from runtime.agent.agent import AnyAgent
from runtime.agent.tool import Tool
from runtime.errors import InvalidInputError
from runtime.validation import encode_json

# Each has `name`, `description` and `parameters`.
Declarations = Sequence[Mapping[str, Any]]

# The most that OpenAI takes in one request.
MAX_CLIENT_TOOLS = 128
_FIELDS = {"name", "description", "parameters"}


def check_client_tools(declared: object, max_bytes: int) -> Declarations:
    """Return them as they come back from storage, so that every attempt offers the same."""
    if declared is None:
        return ()
    if not isinstance(declared, list | tuple) or len(declared) > MAX_CLIENT_TOOLS:
        raise InvalidInputError(f"client_tools must be a list of up to {MAX_CLIENT_TOOLS} tools.")
    if not all(isinstance(each, dict) and each.keys() == _FIELDS for each in declared):
        raise InvalidInputError("A client's tool is a dict of name, description and parameters.")
    stored: Declarations = json.loads(
        encode_json("client_tools", declared, max_bytes, allow_nan=False)
    )
    if len(_by_name(stored)) < len(stored):
        raise InvalidInputError("Two of the client's tools have the same name. Rename one.")
    return stored


def with_client_tools(agent: AnyAgent, declared: Declarations) -> AnyAgent:
    """Where names clash, the agent's own tool stays, or a client could forge its results."""
    if not declared:
        return agent
    added = {name: tool for name, tool in _by_name(declared).items() if name not in agent._toolbox}
    agent = copy.copy(agent)
    object.__setattr__(agent, "_toolbox", {**agent._toolbox, **added})
    return agent


def _by_name(declared: Declarations) -> dict[str, Tool]:
    tools = (Tool.from_schema(**each) for each in declared)
    return {tool._spec.name: tool for tool in tools}
