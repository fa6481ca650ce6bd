"""Rewrite a JSON Schema into a form that more providers accept."""

from collections.abc import Callable, Mapping
from typing import Any

Schema = Mapping[str, Any]

# The keywords that hold schemas. Others, such as `default`, hold data that may only look like one.
_BY_NAME = ("properties", "patternProperties", "$defs")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE = ("items", "additionalProperties", "propertyNames", "contentSchema", "not")


def map_children(schema: Schema, change: Callable[[Schema], Any]) -> dict[str, Any]:
    """Return a copy of `schema` in which `change` was applied to each schema directly inside it."""

    def visit(child: Any) -> Any:
        return change(child) if isinstance(child, Mapping) else child

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, Mapping):
            copy[keyword] = {name: visit(child) for name, child in value.items()}
        elif keyword in _LISTED and isinstance(value, list):
            copy[keyword] = [*map(visit, value)]
        elif keyword in _SINGLE:
            copy[keyword] = visit(value)
    return copy


def inline_refs(schema: Schema) -> dict[str, Any]:
    """Write out the definitions in a schema from pydantic, except those that contain themselves."""
    definitions = schema.get("$defs", {})
    needed: list[str] = []

    def inline(node: Schema, inside: tuple[str, ...] = ()) -> dict[str, Any]:
        name = node.get("$ref", "").removeprefix("#/$defs/")
        if name in inside and name not in needed:
            needed.append(name)
        if name in definitions and name not in needed:
            siblings = {key: value for key, value in node.items() if key != "$ref"}
            return inline({**definitions[name], **siblings}, (*inside, name))
        copy = map_children(node, lambda child: inline(child, inside))
        # Its mapping names definitions, and each choice has its own tag as a constant anyway.
        copy.pop("discriminator", None)
        return copy

    result = inline({key: value for key, value in schema.items() if key != "$defs"})
    for name in needed:  # The list may grow meanwhile.
        result.setdefault("$defs", {})[name] = inline(definitions[name])
    return result


def allow_extra_properties(schema: Schema) -> dict[str, Any]:
    """Return `schema` without `additionalProperties`, at any depth."""
    copy = map_children(schema, allow_extra_properties)
    copy.pop("additionalProperties", None)
    return copy
