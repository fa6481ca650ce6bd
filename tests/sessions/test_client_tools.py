"""Tools that come with a request, and are stored with its turn."""

import pytest

from runtime import Agent, InvalidInputError, open_runtime
from runtime.testing import ScriptedModel
from tests.kit import call, session

pytestmark = pytest.mark.trio

PICK = {"name": "pick", "description": "Ask.", "parameters": {"type": "object"}}


async def test_another_process_offers_them_for_the_rest_of_the_turn_and_no_longer(sqlite):
    model = ScriptedModel([call("pick"), "Booked.", "Bye."])
    async with open_runtime(Agent(model), storage=sqlite) as rt:
        (pending,) = await (await session(rt).start("Hi", client_tools=[PICK])).pending()
    async with open_runtime(Agent(model), storage=sqlite) as rt:
        turn = await session(rt).turn(1)
        await turn.answer(pending.id, "Monday", as_user=True)
        assert (await turn.result()).text == "Booked."
        await session(rt).send("Thanks")
    assert [len(prompt.tools) for prompt in model.prompts] == [1, 1, 0]


async def test_a_client_cannot_take_over_a_tool_of_the_agent():
    def pick() -> str:
        """Pick a day."""
        return "Friday"

    agent = Agent(ScriptedModel([call("pick"), "Booked."]), tools=[pick])
    async with open_runtime(agent, storage="memory://") as rt:
        await session(rt).send("Hi", client_tools=[PICK])
        assert (await session(rt).history())[2].text == "Friday"


@pytest.mark.parametrize(
    ("tools", "why"),
    [
        (PICK, "must be a list"),
        ([PICK] * 129, "up to 128"),
        ([PICK, PICK], "same name"),
        ([{**PICK, "approval": True}], "name, description and parameters"),
        ([{**PICK, "name": "a b"}], "cannot name a tool"),
        ([{**PICK, "parameters": []}], "JSON Schema"),
    ],
)
async def test_a_bad_declaration_is_refused_with_nothing_stored(tools, why):
    async with open_runtime(Agent(ScriptedModel()), storage="memory://") as rt:
        with pytest.raises(InvalidInputError, match=why):
            await session(rt).send("Hi", client_tools=tools)
        assert await session(rt).history() == []
