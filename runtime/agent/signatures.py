"""From a function's signature and docstring to a JSON Schema, and a check of arguments."""

import inspect
import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_type_hints

import docstring_parser
from pydantic import (
    ConfigDict,
    Field,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    create_model,
)

from runtime.agent.arguments import mend_arguments
from runtime.errors import InvalidInputError
from runtime.values.keys import SessionKey
from runtime.values.schemas import inline_refs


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
    # Turns a call's JSON text into its arguments by name, or raises pydantic's `ValidationError`.
    validate: Callable[[str], dict[str, Any]]
    # The function's parameters that are given the `ToolContext`.
    context_names: tuple[str, ...] = ()


_JSON_OBJECT = TypeAdapter(dict[str, Any])
# The heading of the parameters, in Google's or NumPy's style.
_HEADING = re.compile(
    r"^(?:(?:Keyword |Other )?(?:Args|Arguments|Parameters|Params))(?::|\n-+) *$\n?", re.MULTILINE
)


def schema_parameters(description: str, schema: Mapping[str, Any]) -> Parameters:
    if not isinstance(description, str):
        raise InvalidInputError("A tool's description must be a str.")
    try:
        # Copied, so that the caller cannot change it under a running turn.
        schema = json.loads(json.dumps(dict(schema), allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        schema = {}
    if schema.get("type") != "object":
        raise InvalidInputError(
            'parameters must be a JSON Schema such as {"type": "object", "properties": {...}}.'
        )
    return Parameters(
        description, schema, lambda text: _JSON_OBJECT.validate_json(mend_arguments(text, schema))
    )


def parameters_of(function: Callable[..., Any], name: str) -> Parameters:
    try:
        free = dict(inspect.signature(function).parameters)
        bound: tuple[str, ...] = ()
        if isinstance(function, partial):
            # What the host has bound is not the model's to see or change.
            free = {key: each for key, each in free.items() if key not in function.keywords}
            function = function.func
            bound = tuple(key for key in inspect.signature(function).parameters if key not in free)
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
        docstring = inspect.getdoc(function) or inspect.cleandoc(inner.__doc__ or "")
        return build(signature, docstring, bound)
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
def _build(signature: inspect.Signature, docstring: str, bound: tuple[str, ...]) -> Parameters:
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
    described = {
        each.arg_name: each.description for each in docstring_parser.parse(docstring).params
    }
    del schema["title"]
    moved = []
    for name, field in schema["properties"].items():
        field.pop("title", None)
        if described.get(name) and "description" not in field:
            field["description"] = described[name]
            moved.append(name)
    schema = inline_refs(schema)
    description = _without_entries(docstring, [*moved, *context_names, *bound])

    def validate(arguments: str) -> dict[str, Any]:
        try:
            values = model.model_validate_json(arguments)
        except ValidationError:
            # Only now, since a validator of the host's may want a value as it was written.
            values = model.model_validate_json(mend_arguments(arguments, schema))
        return dict(zip(names, (value for _, value in values), strict=True))

    return Parameters(description, schema, validate, tuple(context_names))


def _without_entries(docstring: str, names: Collection[str]) -> str:
    """Return the docstring without what it says of these parameters.

    The text is cut, and not put together from its parsed form, which lacks what no style knows.
    """
    name = f"(?:{'|'.join(names) or '(?!)'})"
    # An entry goes on over the lines that are indented further than its first.
    rest = r".*(?:\n+\1 +.*)*\n?"
    field = (
        rf"^( *)[:@](?:param|parameter|arg|argument|key|keyword|type) (?:[^:\n]* )?{name}:{rest}"
    )
    entry = re.compile(rf"^( *){name}(?: *\(.*?\))? *(?::|$){rest}", re.MULTILINE)
    text, *sections = _HEADING.split(re.sub(field, "", docstring, flags=re.MULTILINE))
    for heading, section in zip(_HEADING.findall(docstring), sections, strict=False):
        # The entries end at the next heading, or in Google's style where the indentation does.
        is_google = ":" in heading
        end = re.search(r"^\S|\Z" if is_google else r"^.+\n-+ *$|\Z", section, re.MULTILINE)
        assert end is not None
        left = entry.sub("", section[: end.start()])
        text += (heading if left.strip() else "") + left + section[end.start() :]
    return re.sub(r"\n{3,}", "\n\n", text).strip()
