"""From a function's signature and docstring to a JSON Schema, and a check of arguments."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model

from runtime.errors import InvalidInputError
from runtime.values.keys import SessionKey


@dataclass(frozen=True, slots=True)
class ToolContext:
    """Given to a tool's parameter of this type. The model can neither see nor set it."""

    key: SessionKey
    turn: int
    call_id: str
    context: Any


@dataclass(frozen=True, slots=True)
class Parameters:
    description: str
    schema: Mapping[str, Any]
    _model: type[BaseModel]
    _names: tuple[str, ...]
    _context_names: tuple[str, ...]

    def bind(self, arguments: str, context: ToolContext) -> dict[str, Any]:
        """Return the keyword arguments of a call, or raise pydantic's `ValidationError`."""
        values = (value for _, value in self._model.model_validate_json(arguments or "{}"))
        given = dict(zip(self._names, values, strict=True))
        return given | dict.fromkeys(self._context_names, context)


def parameters_of(function: Callable[..., Any], name: str) -> Parameters:
    try:
        free = dict(inspect.signature(function).parameters)
        if isinstance(function, partial):
            # What the host has bound is not the model's to see or change.
            free = {key: each for key, each in free.items() if key not in function.keywords}
            function = function.func
        inner = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError("it is a generator. Return the whole result.")
        if next(iter(free), None) == "self":
            raise TypeError("it is a method with no object. Pass `instance.method`.")
        # Only these annotations are resolved, so the others may name what is never imported.
        written = {key: p.annotation for key, p in free.items() if p.annotation is not p.empty}
        hints = get_type_hints(
            SimpleNamespace(__annotations__=written),
            getattr(inner, "__globals__", {}),
            include_extras=True,
        )
        signature = inspect.Signature(
            [each.replace(annotation=hints.get(key, Any)) for key, each in free.items()]
        )
        build = _build if _is_hashable(signature) else _build.__wrapped__
        return build(signature, inspect.getdoc(function) or inspect.cleandoc(inner.__doc__ or ""))
    except NameError as error:
        raise InvalidInputError(
            f"{name} cannot be a tool: {error}. Import or define that type at module level."
        ) from None
    except (TypeError, ValueError, PydanticUserError) as error:
        raise InvalidInputError(f"{name} cannot be a tool: {str(error).splitlines()[0]}") from None


def _is_hashable(signature: inspect.Signature) -> bool:
    try:
        hash(signature)
    except TypeError:
        return False
    return True


# By signature and not by function, since a factory makes new closures for each turn.
@lru_cache(maxsize=1024)
def _build(signature: inspect.Signature, docstring: str) -> Parameters:
    fields: dict[str, Any] = {}
    names: list[str] = []
    context_names: list[str] = []
    for each in signature.parameters.values():
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise TypeError(f"a model passes arguments by name, so it cannot fill `{each}`.")
        if ToolContext in (each.annotation, *get_args(each.annotation)):
            context_names.append(each.name)
            continue
        # Under an alias, since pydantic keeps names such as `schema` and `_id` for itself.
        fields[f"field{len(names)}"] = (
            Annotated[each.annotation, Field(validation_alias=each.name)],
            ... if each.default is each.empty else each.default,
        )
        names.append(each.name)
    model = create_model("arguments", __config__=ConfigDict(extra="forbid"), **fields)

    schema = model.model_json_schema()
    parsed = docstring_parser.parse(docstring)
    described = {each.arg_name: each.description for each in parsed.params}
    del schema["title"]
    for name, field in schema["properties"].items():
        field.pop("title", None)
        if described.get(name):
            field.setdefault("description", described[name])
    description = "\n\n".join(filter(None, (parsed.short_description, parsed.long_description)))
    return Parameters(description, schema, model, tuple(names), tuple(context_names))
