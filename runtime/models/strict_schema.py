"""The part of JSON Schema that providers can enforce as they generate."""

from collections.abc import Mapping
from typing import Any

# Bounds, patterns and formats are refused by one provider or another. The runtime checks them.
_KEPT = ("type", "description", "enum", "const")
_UNSUPPORTED = ("prefixItems", "patternProperties", "allOf", "not")


class _NotStrictError(Exception):
    pass


def strict_schema(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return `schema` with closed objects whose fields are all required, and no references.

    Return None for one that cannot be put so, such as a dict, `Any` or a recursive type.
    """
    try:
        return _strict(schema, schema.get("$defs", {}))
    except _NotStrictError:
        return None


def _strict(node: Any, definitions: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(node, Mapping) or any(name in node for name in _UNSUPPORTED):
        raise _NotStrictError
    strict = {name: node[name] for name in _KEPT if name in node}
    if "$ref" in node:
        # A definition is out of reach from within itself, which is how recursion is found.
        others = dict(definitions)
        return _strict(others.pop(node["$ref"].rpartition("/")[2], None), others) | strict
    if choices := node.get("anyOf") or node.get("oneOf"):
        strict["anyOf"] = [_strict(choice, definitions) for choice in choices]
    elif node.get("type") == "array":
        strict["items"] = _strict(node.get("items"), definitions)
    elif node.get("type") == "object":
        if "properties" not in node or node.get("additionalProperties"):
            raise _NotStrictError
        fields = {name: _strict(each, definitions) for name, each in node["properties"].items()}
        strict |= {"properties": fields, "required": [*fields], "additionalProperties": False}
    elif "type" not in node:
        raise _NotStrictError
    return strict


def openai_format(schema: Mapping[str, Any]) -> dict[str, Any]:
    strict = strict_schema(schema)
    return {"name": "output", "schema": strict or dict(schema), "strict": strict is not None}
