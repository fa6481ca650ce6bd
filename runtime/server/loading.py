"""Import the agent that `serve --app` names."""

import inspect
import os
import sys
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from typing import Any

from runtime import Agent, Handler, InvalidInputError, SessionKey


def load_agent(path: str) -> Agent | Handler | Callable[[SessionKey], Any]:
    """`path` is `module:attribute`. The working directory is searched first, as uvicorn does."""
    module_name, _, attribute = path.partition(":")
    names = [*module_name.split("."), *attribute.split(".")]
    if not all(map(str.isidentifier, names)) or module_name.endswith(".py"):
        raise InvalidInputError("--app takes MODULE:ATTRIBUTE, such as shop:agent for shop.py.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module's own import failed, and the traceback shows where.
        why = f"--app: There is no module {module_name} in {os.getcwd()}, or installed."
        raise InvalidInputError(why) from None
    try:
        found: Any = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise InvalidInputError(f"--app: {module_name} has no attribute {attribute}.") from None
    if not (isinstance(found, Agent | Handler) or _takes_a_key(found)):
        kind = type(found)
        raise InvalidInputError(
            f"--app: {path} is a {kind.__module__}.{kind.__name__}. Name an Agent, a Handler, "
            "or a function from a SessionKey to either."
        )
    agent: Agent | Handler | Callable[[SessionKey], Any] = found
    return agent


def _takes_a_key(function: Any) -> bool:
    try:
        inspect.signature(function).bind("key")
    except (TypeError, ValueError):
        return False
    return True
