"""Lists what a program relies on besides names: defaults, how a call is awaited, and its types.

A type that is not exported is described at each route that leads to it, such as
`runtime.Statistics.pool.running`, so it can be moved and renamed freely. `v1/contracts.txt` is
what this printed on the released library.
"""

import argparse
import ast
import dataclasses
import inspect
import textwrap
import typing
from collections import abc
from contextlib import AbstractAsyncContextManager
from datetime import datetime, timedelta
from enum import Enum
from importlib import import_module

from pydantic import BaseModel

import runtime
from tests.released import surface

_SCALARS = (str, int, float, bool, bytes, datetime, timedelta, type(None))
_SPECIAL_METHODS = {"__aenter__", "__aexit__", "__aiter__", "__add__", "__call__"}
# Only the runtime builds these, so their constructors may change.
_NOT_BUILT_BY_USERS = {*surface.HANDLES, "Statistics"}


def exported():
    modules = map(import_module, surface.MODULES)
    return [f"{module.__name__}.{name}" for module in modules for name in module.__all__]


def _is_ours(cls):
    return inspect.isclass(cls) and cls.__module__.partition(".")[0] == "runtime"


def _hints(owner):
    # The exported names stand in for those that a module imports only for type checkers.
    public = {name: getattr(runtime, name) for name in runtime.__all__}
    return typing.get_type_hints(owner, localns=public)


def _fields(cls):
    """Map each public field to its default, or to `MISSING`."""
    if issubclass(cls, BaseModel):
        return {
            name: dataclasses.MISSING
            if each.is_required()
            else each.get_default(call_default_factory=True)
            for name, each in cls.model_fields.items()
        }
    return {
        each.name: each.default_factory() if callable(each.default_factory) else each.default
        for each in (dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ())
        if not each.name.startswith("_")
    }


def _default(route, value):
    if value is dataclasses.MISSING or value is inspect.Parameter.empty:
        yield f"{route} is required"
    elif isinstance(value, Enum):
        yield from _default(route, value.value)
    elif _is_ours(type(value)):
        yield f"{route} defaults to a {type(value).__name__}"
        for name in _fields(type(value)):
            yield from _default(f"{route}.{name}", getattr(value, name))
    elif callable(value):
        yield f"{route} defaults to a function"
    else:
        is_whole = isinstance(value, float) and value.is_integer()
        yield f"{route} defaults to {int(value) if is_whole else value!r}"


def _calling_style(function):
    """Tell it by what the call returns, since a decorator and a plain `def` can give the same."""
    returned = _hints(function).get("return")
    returned = typing.get_origin(returned) or returned
    if inspect.iscoroutinefunction(function) or returned in (abc.Awaitable, abc.Coroutine):
        return "await"
    if inspect.isasyncgenfunction(function):
        return "async for"
    is_wrapped_generator = inspect.isasyncgenfunction(inspect.unwrap(function))
    if is_wrapped_generator or returned is AbstractAsyncContextManager:
        return "async with"
    return "async for" if returned in (abc.AsyncIterator, abc.AsyncGenerator) else "a plain call"


def _set_by_constructor(cls):
    """Map the public attributes that `__init__` assigns to their annotations, if any."""
    constructor = vars(cls).get("__init__")
    if not inspect.isfunction(constructor) or not constructor.__code__.co_filename.endswith(".py"):
        return {}
    found = {}
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(constructor)))):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                owner, _, name = ast.unparse(target).partition(".")
                if owner == "self" and name.isidentifier() and not name.startswith("_"):
                    hint = getattr(node, "annotation", None)
                    found[name] = hint and eval(ast.unparse(hint), constructor.__globals__)
    return found


class _Library:
    def __init__(self, names):
        self._values = {}
        for name in names:
            module, _, short = name.rpartition(".")
            if hasattr(import_module(module), short):
                self._values[name] = getattr(import_module(module), short)
        classes = sorted(name for name, value in self._values.items() if inspect.isclass(value))
        self._names = {self._values[name]: name for name in reversed(classes)}

    def facts(self):
        for name, value in self._values.items():
            yield f"{name} is exported"
            if inspect.isfunction(value):
                yield from self._function(name, value, ())
            elif self._names.get(value) == name:
                yield from self._constructor(name, value)
                yield from self._class(name, value, ())
            else:
                yield from self._type(name, value, ())

    def _type(self, route, hint, parents, given=False):
        """A type that the caller gives (`given`) may be widened, so it is not named."""
        origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
        if origin is typing.Literal:
            yield from (f"{route} can be {each!r}" for each in arguments)
        elif isinstance(hint, list):  # The parameters of a Callable.
            for each in hint:
                yield from self._type(route, each, parents, given)
        elif origin in _SCALARS or (inspect.isclass(origin) and origin in self._names):
            if not given:
                yield f"{route} has type {self._names.get(origin, origin.__name__)}"
        elif _is_ours(origin):
            if origin not in parents:
                yield from self._class(route, origin, (*parents, origin), given)
        else:
            yield from self._type(route, list(arguments), parents, given)

    def _constructor(self, route, cls):
        if cls.__name__ in _NOT_BUILT_BY_USERS or issubclass(cls, Enum):
            return
        yield f"{route} is used with a plain call"
        if fields := _fields(cls):
            for name, default in fields.items():
                yield from _default(f"{route}({name})", default)
        elif inspect.isfunction(cls.__init__):
            yield from self._parameters(route, cls.__init__, ())

    def _class(self, route, cls, parents, given=False):
        for base in cls.__mro__[1:]:
            if base in self._names or (base.__module__ == "builtins" and base is not object):
                yield f"{route} is a {self._names.get(base, base.__name__)}"
        if issubclass(cls, Enum):
            yield from (f"{route} can be {each.name} = {each.value!r}" for each in cls)
        for place, name in enumerate(getattr(cls, "_fields", ())):
            yield f"{route}[{place}] is {name}"
        attributes = {}
        for base in filter(_is_ours, reversed(cls.__mro__)):
            attributes |= _set_by_constructor(base)
            for name, member in vars(base).items():
                member = getattr(member, "__func__", member)
                if name.startswith("_") and name not in _SPECIAL_METHODS:
                    continue
                if isinstance(member, property):
                    attributes[name] = _hints(member.fget).get("return")
                elif inspect.isfunction(member) and member is _resolved(cls, name):
                    yield from self._function(f"{route}.{name}", member, parents)
        if issubclass(cls, BaseModel):
            attributes |= {name: each.annotation for name, each in cls.model_fields.items()}
        else:
            attributes |= _hints(cls)
        for name, hint in attributes.items():
            if not name.startswith("_"):
                yield f"{route}.{name} is an attribute"
                yield from self._type(f"{route}.{name}", hint, parents, given)

    def _function(self, route, function, parents):
        yield f"{route} is used with {_calling_style(function)}"
        yield from self._parameters(route, function, parents)
        yield from self._type(f"{route}()", _hints(function).get("return"), parents)

    def _parameters(self, route, function, parents):
        hints = _hints(function)
        for name, each in inspect.signature(function).parameters.items():
            if name in ("self", "cls") or name.startswith("_"):
                continue
            if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
                yield from _default(f"{route}({name})", each.default)
            yield from self._type(f"{route}({name})", hints.get(name), parents, given=True)


def _resolved(cls, name):
    member = inspect.getattr_static(cls, name)
    return getattr(member, "__func__", member)


def _model_errors():
    """`kind` and `retryable` are worked out by the constructor, so no annotation shows them."""
    for kind in type(runtime.ModelError("", kind="timeout").kind):
        retryable = runtime.ModelError("", kind=kind).retryable
        yield f"runtime.ModelError.kind can be {kind.value!r}, with retryable {retryable}"


def _command_line(command, route):
    yield f"{route} is used with a shell"
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from _command_line(inner, f"{route} {word}")
            continue
        for flag in action.option_strings or [action.dest]:
            default = dataclasses.MISSING if action.required else action.default
            if default != argparse.SUPPRESS:
                yield from _default(f"{route}({flag})", default)
                yield f"{route}({flag}) takes {1 if action.nargs is None else action.nargs} values"
                yield from (f"{route}({flag}) can be {each!r}" for each in action.choices or ())


def _schema(route, schema, components):
    if "$ref" in schema:
        schema = {**components[schema["$ref"].rpartition("/")[2]], **schema}
    if "type" in schema:
        yield f"{route} has type {schema['type']}"
    if "default" in schema:
        yield from _default(route, schema["default"])
    yield from (f"{route} can be {each!r}" for each in schema.get("enum", ()))
    for each in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from _schema(route, each, components)
    for name, each in schema.get("properties", {}).items():
        yield from _schema(f"{route}.{name}", each, components)


def _http():
    api = surface.build_app(surface.Settings(storage="memory://")).openapi()
    components = api["components"]["schemas"]
    for path, operations in api["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            for each in operation.get("parameters", ()):
                yield from _schema(f"{route}({each['name']})", each["schema"], components)
            parts = {"body": operation.get("requestBody", {}), **operation["responses"]}
            for name, part in parts.items():
                # Errors have one shape, which the recorded frames show.
                if name == "body" or name.startswith("2"):
                    for content in part.get("content", {}).values():
                        yield from _schema(f"{route} {name}", content.get("schema", {}), components)


def current(names):
    """Describe the library as a program that knows only the exported `names` sees it."""
    facts = {*_Library(names).facts(), *_model_errors(), *_http()}
    facts.update(_command_line(surface.parser(), "session-runtime"))
    for name, default in _fields(surface.Settings).items():
        facts.update(_default(f"serve's setting {name}", default))
    return facts


if __name__ == "__main__":
    print(*sorted(current(exported())), sep="\n")
