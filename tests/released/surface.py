"""Lists the public names, parameters, flags and routes, one on a line.

`python -m tests.released.surface` adds the new ones to surface.txt. No line ever leaves that file.
"""

import argparse
import dataclasses
import inspect
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import get_type_hints

from pydantic import BaseModel

from runtime import Statistics
from runtime.cli.arguments import parser
from runtime.server.settings import Settings
from runtime.server.standalone import build_app
from runtime.sessions.request import TurnOptions

RECORD = Path(__file__).with_name("surface.txt")
MODULES = ["runtime", "runtime.adapters", "runtime.model", "runtime.server", "runtime.testing"]
# The runtime makes these, so their constructors are not public.
HANDLES = {
    *("ActorRef", "ReplyStream", "Runtime", "Scope", "Session", "Supervisor"),
    *("TaskCall", "TaskHandle", "TaskPool", "TaskRunner", "Timer", "Turn"),
    *("ModelSlot", "PromptTurn", "TurnContext"),
}


def _parameters(name, function):
    positional = 0
    for each in inspect.signature(function).parameters.values():
        if each.name != "self" and not each.name.startswith("_"):
            yield f"{name}({each.name})"
            if each.kind is each.POSITIONAL_OR_KEYWORD:
                yield f"{name}({each.name} at {(positional := positional + 1)})"
            if each.default is not each.empty:
                yield f"{name}({each.name} optional)"


def _members(name, cls):
    if issubclass(cls, Enum):
        yield from (f"{name}.{each.name} = {each.value}" for each in cls)
        return
    if issubclass(cls, BaseModel):
        yield from (f"{name}.{field}" for field in cls.model_fields)
        return
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{f.name}" for f in dataclasses.fields(cls) if f.name[0] != "_")
    if cls.__name__ not in HANDLES and inspect.isfunction(cls.__init__):
        yield from (each for each in _parameters(name, cls.__init__) if "args)" not in each)
    for base in cls.__mro__:
        for member, value in vars(base).items() if base.__module__.startswith("runtime") else ():
            if not member.startswith("_"):
                yield f"{name}.{member}"
                if inspect.isfunction(value):
                    yield from _parameters(f"{name}.{member}", value)


def _statistics():
    """The classes of a snapshot's parts are not exported, but their fields are public."""
    for part, cls in get_type_hints(Statistics).items():
        yield from (f"runtime.Statistics.{part}.{each.name}" for each in dataclasses.fields(cls))


def _library():
    yield from _statistics()
    for module in map(import_module, MODULES):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            yield name
            if inspect.isclass(value):
                yield from _members(name, value)
            elif inspect.isfunction(value):
                yield from _parameters(name, value)
    yield from (f"turn option {option}" for option in TurnOptions.__optional_keys__)


def _command_line(command, name):
    yield name
    for action in command._actions:
        yield from (f"{name} {flag}" for flag in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from _command_line(inner, f"{name} {word}")


def _routes():
    app = build_app(Settings(storage="memory://"))
    for path, operations in app.openapi()["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {path}")
            yield from (f"{route} {each['name']}" for each in operation.get("parameters", ()))
    for name, schema in app.openapi()["components"]["schemas"].items():
        yield from (f"body {name}.{field}" for field in schema.get("properties", ()))


def current():
    return {*_library(), *_command_line(parser(), "session-runtime"), *_routes()}


def recorded():
    return set(RECORD.read_text("utf-8").splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | current())), "utf-8")
