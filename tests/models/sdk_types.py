"""Check a request against the types of the official `openai` and `anthropic` packages.

Their parameters are TypedDicts. pydantic would ignore an unknown key in one, and would check an
`Iterable` only when it is consumed, so this walks the annotations itself.
"""

import json
from collections import abc
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

from runtime import AnthropicMessages, OpenAIChat, OpenAIResponses

MODELS = (OpenAIChat, OpenAIResponses, AnthropicMessages)


def checked_request(model, prompt):
    """Render `prompt`, assert that the model's SDK would take the request, and return it."""
    body = json.loads(model.render(prompt))
    assert_valid(type(model), body)
    return body


def assert_valid(model_class, body):
    """`body` is parsed JSON, such as that of a `ScriptedServer`'s recorded request."""
    faults = type_faults(body, _request_type(model_class))
    assert not faults, "\n".join(faults)


def _request_type(model_class):
    # Imported here, since each package takes a second to load.
    if model_class is AnthropicMessages:
        from anthropic.types import MessageCreateParams

        return MessageCreateParams
    from openai.types.chat import CompletionCreateParams
    from openai.types.responses import ResponseCreateParams

    return {OpenAIChat: CompletionCreateParams, OpenAIResponses: ResponseCreateParams}[model_class]


def type_faults(value, kind, path="body"):
    """List the ways in which the JSON `value` is no `kind`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (object, Any):
        return []
    if origin in (Annotated, Required, NotRequired):
        return type_faults(value, arguments[0], path)
    if hasattr(kind, "__value__"):  # A TypeAliasType.
        return type_faults(value, kind.__value__, path)
    if origin in (Union, UnionType):
        # Report the member that came closest: the one whose faults lie deepest, and are fewest.
        found = [type_faults(value, member, path) for member in arguments]
        return [] if not all(found) else min(found, key=_distance)
    if origin is Literal:
        matches = any(type(value) is type(each) and value == each for each in arguments)
        return [] if matches else [f"{path}: {value!r} is none of {arguments}"]
    if is_typeddict(kind) and type(value) is dict:
        return _dict_faults(value, kind, path)
    if origin in (dict, abc.Mapping) and type(value) is dict:
        return [f for k, v in value.items() for f in type_faults(v, arguments[1], f"{path}.{k}")]
    if _is_list(origin) and type(value) is list:
        entries = enumerate(value)
        return [f for i, v in entries for f in type_faults(v, arguments[0], f"{path}.{i}")]
    if kind in (str, int, float, bool, NoneType, None):
        allowed = {float: (float, int), None: (NoneType,)}.get(kind, (kind,))
        if type(value) in allowed:
            return []
    return [f"{path}: {value!r:.60} is no {getattr(kind, '__name__', kind)}"]


def _is_list(origin):
    is_sdk_sequence = getattr(origin, "__name__", "") == "SequenceNotStr"
    return is_sdk_sequence or origin in (list, abc.Iterable, abc.Sequence)


def _dict_faults(value, kind, path):
    hints = _hints(kind)
    faults = [f"{path}.{name}: unknown key" for name in value.keys() - hints.keys()]
    for name, hint in hints.items():
        if name in value:
            faults += type_faults(value[name], hint, f"{path}.{name}")
        # `__required_keys__` misses `Required` in an annotation that is postponed, as theirs are.
        elif get_origin(hint) is Required or (
            name in kind.__required_keys__ and get_origin(hint) is not NotRequired
        ):
            faults.append(f"{path}.{name}: missing")
    return faults


@cache
def _hints(kind):
    return get_type_hints(kind, include_extras=True)


def _distance(faults):
    places = [fault.partition(":")[0] for fault in faults]
    is_other_variant = any(place.endswith((".type", ".role", ".stream")) for place in places)
    return is_other_variant, -min(place.count(".") for place in places), len(faults)
