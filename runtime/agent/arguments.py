"""Mend the slips that models make in a tool's arguments, where the schema shows what was meant."""

import json
from collections.abc import Iterator
from typing import Any

from runtime.values.schemas import Schema

_TYPE_NAMES = {list: "array", dict: "object", bool: "boolean", int: "integer", float: "number"}


def mend_arguments(text: str, schema: Schema) -> str:
    """Return the JSON `text`, with these slips mended at any depth. Any other fault stays.

    - A value is written as a JSON string, where the schema allows no string.
    - An optional property is null, which its schema does not allow.
    - A string has a raw line break.
    - There is nothing, or null, in place of no arguments.
    """
    try:
        value = json.loads(text.strip() or "null", strict=False)
        return json.dumps(_mend({} if value is None else value, schema, schema))
    except (ValueError, RecursionError):
        return text
    except (TypeError, AttributeError):
        return text  # A schema from elsewhere may be malformed, and then shows nothing.


def _mend(value: Any, schema: Any, root: Schema) -> Any:
    choices = [*_choices(schema, root)]
    if isinstance(value, str) and not _matching(choices, value):
        try:
            decoded = json.loads(value, strict=False)
        except ValueError:
            return value
        if not _matching(choices, decoded):
            return value
        value = decoded
    matching = _matching(choices, value)
    if len(matching) != 1:
        return value
    [choice] = matching
    if isinstance(value, list):
        first, rest = choice.get("prefixItems", ()), choice.get("items")
        return [
            _mend(item, first[at] if at < len(first) else rest, root)
            for at, item in enumerate(value)
        ]
    if isinstance(value, dict):
        known, rest = choice.get("properties", {}), choice.get("additionalProperties")
        return {
            name: _mend(item, known.get(name, rest), root)
            for name, item in value.items()
            if item is not None
            or name in choice.get("required", ())
            or _matching([*_choices(known.get(name), root)], None)
        }
    return value


def _choices(schema: Any, root: Schema) -> Iterator[Schema]:
    """Yield the alternatives of a schema. One that is unknown allows anything."""
    if not isinstance(schema, dict):
        yield {}
    elif "$ref" in schema:
        target: Any = root
        for step in schema["$ref"].split("/")[1:]:
            target = target.get(step, {})
        yield from _choices(target, root)
    elif "type" not in schema and (listed := schema.get("anyOf") or schema.get("oneOf")):
        for each in listed:
            yield from _choices(each, root)
    else:
        yield schema


def _matching(choices: list[Schema], value: Any) -> list[Schema]:
    """The choices that allow the value's type, and its tag if it is an object that has one."""
    name = "null" if value is None else _TYPE_NAMES.get(type(value), "string")
    names = {name, "number"} if name == "integer" else {name}
    found = []
    for choice in choices:
        allowed = choice.get("type", name)
        tags = choice.get("properties", {}).items() if isinstance(value, dict) else ()
        if names.intersection([allowed] if isinstance(allowed, str) else allowed) and all(
            value.get(key) in (None, field["const"])
            for key, field in tags
            if isinstance(field, dict) and "const" in field
        ):
            found.append(choice)
    return found
