from types import MappingProxyType

import anyio
import pytest

from runtime import Agent, open_runtime
from runtime.errors import InvalidInputError, ModelError
from runtime.testing import Cut, ScriptedModel, Thought
from runtime.values.messages import PromptMessage, Role, ToolCall, Usage
from runtime.values.model import LlmCall, Prompt, ToolSpec
from tests.kit import session

pytestmark = pytest.mark.anyio

HELLO = Prompt((PromptMessage(Role.USER, "hello there"),))
CALL = ToolCall("c1", "find", "{}")


class Pieces(list):
    max_bytes = 1000

    def text(self, piece):
        self.append(piece)

    def reasoning(self, piece):
        self.append(Thought(piece))


async def ask(model, prompt=HELLO, sink=None):
    call = LlmCall("s", model.render(prompt))
    return await model.run(call, None, Pieces() if sink is None else sink)


async def test_the_default_echoes_word_by_word():
    completion = await ask(ScriptedModel(), sink=(pieces := Pieces()))
    assert pieces == ["You", " said:", " hello", " there"]
    assert (completion.finish_reason, completion.usage) == ("stop", Usage(2, 4))


async def test_parts_play_in_order():
    model = ScriptedModel([[Thought("hm"), "a b", "", 0, CALL]])
    completion = await ask(model, sink=(pieces := Pieces()))
    assert pieces == [Thought("hm"), "a b"]
    assert completion.message == PromptMessage(Role.ASSISTANT, "a b", (CALL,), reasoning="hm")
    assert completion.finish_reason == "tool_calls"


async def test_a_list_gives_one_step_a_call_and_then_says_it_ran_out():
    model = ScriptedModel(["one", KeyError("two"), ""])
    assert (await ask(model)).message.text == "one"
    with pytest.raises(KeyError):
        await ask(model)
    with pytest.raises(ModelError, match="empty") as caught:
        await ask(model)
    assert caught.value.kind == "incomplete"
    with pytest.raises(ModelError, match=r"3 step.*call 4"):
        await ask(model)
    assert model.running == 0


async def test_a_prompt_is_recorded_as_it_was_rendered():
    prompt = Prompt(
        (
            PromptMessage(Role.USER, "a\x00\u2028é"),
            PromptMessage(Role.ASSISTANT, "", (CALL,), reasoning="r", opaque={"k": [1]}),
            PromptMessage(Role.TOOL, "no", tool_call_id="c1", is_error=True),
        ),
        (ToolSpec("find", "Finds.", MappingProxyType({"type": "object"})),),
    )

    async def script(seen):
        return seen.tools[0].name

    model, silent = ScriptedModel(script), ScriptedModel(record=False)
    assert (await ask(model, prompt)).message.text == "find"
    assert model.prompts == [prompt]
    assert [call.session_id for call in model.calls] == ["s"]
    await ask(silent)
    await silent.wait_for_calls(1)
    assert silent.prompts == silent.calls == []


async def test_calls_in_flight_are_counted_until_cancelled():
    model = ScriptedModel(lambda _: [anyio.Event()])
    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(ask, model)
        await model.wait_for_calls(3)
        assert model.running == 3
        tasks.cancel_scope.cancel()
    assert (model.running, model.peak) == (0, 3)


async def test_a_wrong_script_is_refused():
    for script in (5, [None], [["a", object()]]):
        with pytest.raises(InvalidInputError):
            ScriptedModel(script)
    with pytest.raises(InvalidInputError, match="ScriptedServer"):
        await ask(ScriptedModel([Cut()]))


def test_a_model_can_be_awaited_on_one_event_loop_and_then_on_another():
    async def wait_for_a_call(count):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(model.wait_for_calls, count)
            await anyio.wait_all_tasks_blocked()
            async with open_runtime(Agent(model), storage="memory://") as rt:
                await session(rt).send("Hi")

    model = ScriptedModel()
    anyio.run(wait_for_a_call, 1, backend="asyncio")
    anyio.run(wait_for_a_call, 2, backend="trio")
    assert len(model.prompts) == 2
