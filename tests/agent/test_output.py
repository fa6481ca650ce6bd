import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field

from runtime import (
    Agent,
    ConflictError,
    InvalidInputError,
    ModelError,
    Tool,
    open_runtime,
)
from runtime.agent.output import typed_output
from runtime.models.strict_schema import strict_schema
from runtime.testing import ScriptedModel, ScriptedServer
from tests.kit import call, session, texts
from tests.models.sdk_types import MODELS, assert_valid

pytestmark = pytest.mark.anyio


@dataclass
class Order:
    number: Annotated[int, Field(gt=0)]


class Triage(BaseModel):
    team: Literal["billing", "shipping"]
    orders: list[Order] = []


class Tree(BaseModel):
    children: list["Tree"]


VALID = '{"team": "billing", "orders": [{"number": 4}]}'
TRIAGE = Triage(team="billing", orders=[Order(4)])


def find(number: int) -> str:
    """Find an order."""
    return "shipped"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("kind", "answer", "value"),
    [
        (Triage, f"```json\n{VALID}\n```", TRIAGE),
        (list[Order], '{"response": [{"number": 4}]}', [Order(4)]),
        (Triage, f"Let me sort it.\n\n{VALID}", TRIAGE),
        (list[int], "[1, 2]", [1, 2]),
        (Literal["yes", "no"], '{"response": "no"}', "no"),
        (bool, '{"response": false}', False),
        (dict[str, int], '{"response": 1}', {"response": 1}),
        (Order | Triage, f'{{"response": {VALID}}}', TRIAGE),
        (Tree, '{"children": [{"children": []}]}', Tree(children=[Tree(children=[])])),
    ],
)
async def test_any_type_comes_back_validated_also_on_a_repeat(kind, answer, value):
    async with open_runtime(Agent(ScriptedModel([answer] * 2)), storage="memory://") as rt:
        first = await session(rt).send("q", output=kind, request_id="r")
        repeat = await session(rt).send("q", output=kind, request_id="r")
        once = await rt.scope("t", "u").complete([{"role": "user", "content": "q"}], output=kind)
    assert first.output == repeat.output == once.output == value


async def test_an_invalid_answer_is_sent_back_once_and_is_never_shown_or_stored(storage):
    model = ScriptedModel([call("find", number=4), '{"team": "legal"}', VALID])
    async with open_runtime(Agent(model, tools=[find], output=Triage), storage=storage) as rt:
        async with session(rt).stream("q") as turn:
            assert [piece async for piece in turn.text()] == [VALID]
            reply = await turn.result()
        assert texts(await session(rt).history()) == ["q", "", "shipped", VALID]
        assert (await (await session(rt).turn(1)).result()).output == reply.output == TRIAGE
    assert texts(model.prompts[-1])[-2] == '{"team": "legal"}'
    assert "team: Input should be 'billing' or 'shipping'" in texts(model.prompts[-1])[-1]
    assert reply.usage.output_tokens == 2 + len(VALID.split())


async def test_a_second_invalid_answer_fails_the_turn_and_later_turns_are_plain():
    model = ScriptedModel(["No.", '{"team": "billing", "orders": [{"number": 0}]}', "Hello."])
    async with open_runtime(Agent(model), storage="memory://") as rt:
        with pytest.raises(ModelError, match=r"orders\.0\.number: .* greater than 0") as failure:
            await session(rt).send("q", output=Triage)
        assert (await session(rt).send("hi", request_id="r")).output is None
        with pytest.raises(ConflictError, match="does not fit"):
            await session(rt).send("hi", request_id="r", output=Triage)
    assert (failure.value.kind, failure.value.retryable) == ("incomplete", False)
    assert (texts(model.prompts[-1]), model.prompts[-1].output) == (["hi"], None)


async def test_a_typed_turn_that_waited_gives_its_value():
    model = ScriptedModel([call("find", number=4), VALID])
    tools = [Tool(find, approval=True)]
    async with open_runtime(Agent(model, tools=tools), storage="memory://") as rt:
        turn = await session(rt).start("q", output=Triage)
        [pending] = await turn.pending()
        with pytest.raises(InvalidInputError, match="agent"):
            await turn.approve(pending.id)
        await turn.approve(pending.id, agent=Agent(model, tools=tools, output=Triage))
        assert (await turn.result()).output == TRIAGE


@pytest.mark.parametrize("kind", [object(), 7, type("Plain", (), {})])
def test_what_is_no_type_is_refused(kind):
    with pytest.raises(InvalidInputError, match="output must be"):
        Agent(ScriptedModel(), output=kind)


@pytest.mark.parametrize("kind", [{"type": "object"}, {"type": "int"}, "json", [Triage], TRIAGE])
def test_a_schema_or_a_value_in_place_of_a_type_is_named_as_the_mistake(kind):
    with pytest.raises(InvalidInputError, match=f"not a value of type {type(kind).__name__}"):
        Agent(ScriptedModel(), output=kind)


def test_a_strict_schema_is_closed_and_a_type_that_cannot_be_has_none():
    order = strict_schema(typed_output(Triage).schema)["properties"]["orders"]["items"]
    assert order == {
        "type": "object",
        "properties": {"number": {"type": "integer"}},
        "required": ["number"],
        "additionalProperties": False,
    }
    for kind in (Tree, dict[str, int], list[Any], tuple[int, str]):
        assert strict_schema(typed_output(kind).schema) is None


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("model_class", MODELS)
async def test_each_wire_format_asks_for_the_type_beside_tools(model_class):
    async with ScriptedServer([call("find", number=4), "No.", VALID], strict=True) as server:
        agent = Agent(model_class("m", base_url=server.base_url, max_tokens=99), tools=[find])
        async with open_runtime(agent, storage="memory://") as rt:
            assert (await session(rt).send("q", output=Triage)).output == TRIAGE
    for request in server.requests:
        assert_valid(model_class, request.body)
        assert '"type": "json_schema"' in json.dumps(request.body)
        assert request.body["tools"]
