"""Tools take what models really send, and give them all that they can."""

import json
import sqlite3
from array import array
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, ValidationError

from runtime import ToolContext
from runtime.agent.results import result_text
from runtime.agent.signatures import parameters_of, schema_parameters


class Cat(BaseModel):
    kind: Literal["cat"]
    toys: list[str] = ["ball"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    pet: Dog | None = None
    branches: list["Tree"] = []


def pack(
    need: int,
    items: list[str] | None = None,
    note: str | None = "none",
    limit: int = 5,
    counts: dict[str, int] | None = None,
    pet: Annotated[Cat | Dog, Field(discriminator="kind")] | None = None,
): ...


def validate(**arguments):
    return parameters_of(pack, "pack").validate(json.dumps({"need": 1, **arguments}))


@pytest.mark.parametrize(
    ("name", "sent", "meant"),
    [
        ("items", '["a", "[1]"]', ["a", "[1]"]),
        ("items", "null", None),
        ("counts", '{"a": 1}', {"a": 1}),
        ("note", None, None),
        ("note", '["a"]', '["a"]'),
        ("pet", '{"kind": "cat", "toys": null}', Cat(kind="cat")),
        ("pet", {"kind": "cat", "toys": '["yarn"]'}, Cat(kind="cat", toys=["yarn"])),
    ],
)
def test_a_slip_is_mended_and_nothing_else_changes(name, sent, meant):
    got = validate(limit=None, **{name: sent})
    assert (got[name], got["limit"]) == (meant, 5)


@pytest.mark.parametrize("wrong", [{"need": None}, {"items": "a, b"}, {"counts": {"a": None}}])
def test_what_would_take_a_guess_is_refused(wrong):
    with pytest.raises(ValidationError, match=next(iter(wrong))):
        validate(**wrong)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        (" ", {}),
        ("null", {}),
        ('"{\\"ids\\": [1]}"', {"ids": [1]}),
        ('{"ids": "[1]", "other": null}', {"ids": [1], "other": None}),
        ('{"ids": null, "other": "a\nb"}', {"other": "a\nb"}),
        ('{"odd": [1], "loop": "2"}', {"odd": [1], "loop": "2"}),
    ],
)
def test_a_tool_from_a_schema_forgives_too(text, meant):
    fields = {"ids": {"type": "array"}, "odd": {"type": 3}, "loop": {"$ref": "#/properties/loop"}}
    assert schema_parameters("", {"type": "object", "properties": fields}).validate(text) == meant


def test_only_a_type_that_contains_itself_has_a_ref():
    def plant(tree: Tree): ...

    assert "$" not in json.dumps(parameters_of(pack, "pack").schema)
    parameters = parameters_of(plant, "plant")
    assert list(parameters.schema["$defs"]) == ["Tree"]
    assert "$defs/Dog" not in json.dumps(parameters.schema)
    tree = parameters.validate('{"tree": {"branches": [{"branches": "[{}]"}]}}')["tree"]
    assert tree.branches[0].branches == [Tree()]


@pytest.mark.parametrize(
    ("entries", "rest"),
    [
        (
            "Args:\n    order (int): Its\n        number.\n    ctx: Hidden.\n    key: Hidden.",
            "Ask first.\n\nReturns:\n    order: Cents.\n\nNote:\n    Never twice.",
        ),
        (
            "Parameters\n----------\norder : int\n    Its\n    number.\nkey\n    Hidden.",
            "Returns\n-------\nint\n    Cents.\n\nNotes\n-----\nNever twice.",
        ),
        (
            ":param int order: Its\n    number.\n:param key: Hidden.\n:type key: str",
            ":returns: Cents.\n:raises KeyError: Never twice.",
        ),
    ],
)
def test_the_whole_docstring_reaches_the_model_but_for_hidden_parameters(entries, rest):
    def refund(key: str, order: int, ctx: ToolContext): ...

    refund.__doc__ = f"Refund.\n\n{entries}\n\n{rest}"
    parameters = parameters_of(partial(refund, "secret"), "refund")
    assert parameters.description == f"Refund.\n\n{rest}"
    assert parameters.schema["properties"]["order"]["description"].split() == ["Its", "number."]


@dataclass
class File:
    name: str
    head: bytes


class Account(BaseModel):
    photo: bytes
    password: str = Field(exclude=True)


@pytest.mark.parametrize("binary", [b"", b"\x89P"])
def test_a_result_keeps_all_that_json_can_hold(binary):
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    rows = db.execute("select 1 a, ? b", [binary]).fetchall()
    db.close()
    shown = "<2 bytes of binary data>" if binary else ""
    value = [rows, array("i", [1]), Fraction(1, 3), object(), float("nan"), File("a", binary)]
    value.append(Account(photo=binary, password="hush"))
    assert json.loads(result_text(value)) == [
        [{"a": 1, "b": shown}],
        [1],
        "1/3",
        "<object>",
        None,
        {"name": "a", "head": shown},
        {"photo": shown},
    ]


def test_a_result_may_contain_itself_or_half_a_character():
    value = {"text": "a\ud83d"}
    value["self"] = value
    assert json.loads(result_text(value)) == {"text": "a\ufffd", "self": "<dict>"}
