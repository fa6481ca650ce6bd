"""Against a real model, SmolLM2-135M on llama.cpp. It is tiny, so these prove the path only."""

import os
from typing import Literal

import anyio
import httpx
import pytest
from pydantic import BaseModel

from runtime import Agent, OpenAIChat, Recall, RollingSummary, SlidingWindow, open_runtime
from tests.kit import dialogue, session

URL = os.environ.get("REAL_MODEL_URL")
pytestmark = [
    pytest.mark.anyio,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not URL, reason="REAL_MODEL_URL names no model server"),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def model(**options):
    options = {"temperature": 0, "max_tokens": 16, "first_token_timeout": 600, **options}
    return OpenAIChat("smollm2", base_url=URL, **options)


async def test_sessions_recall_their_own_names_at_once_and_after_a_restart(sqlite):
    names = ["Alice", "Bob", "Carol", "John"]

    async def tell(rt, name):
        await session(rt, user=name).send(f"My name is {name}.")
        await ask(rt, name)

    async def ask(rt, name):
        reply = await session(rt, user=name).send("What is my name?")
        print(f"{name}: {reply.text!r}")
        assert [each for each in names if each in reply.text] == [name]
        assert reply.usage.input_tokens > 0

    for step in (tell, ask):
        async with (
            open_runtime(Agent(model()), storage=sqlite) as rt,
            anyio.create_task_group() as tasks,
        ):
            for name in names:
                tasks.start_soon(step, rt, name)


async def test_a_summary_is_written_stored_and_used(sqlite):
    memory = RollingSummary(model=model(max_tokens=32), max_messages=4, keep_messages=2)
    async with open_runtime(Agent(model(), memory=memory), storage=sqlite) as rt:
        for text in ("My name is Alice.", "I live in Oslo.", "I have a cat.", "I like tea."):
            await session(rt).send(text)
        summary = await session(rt).summarize()
        print(f"Summary: {summary!r}")
    async with open_runtime(Agent(model(), memory=memory), storage=sqlite) as rt:
        await session(rt).send("I am tall.")
        preview = await session(rt).preview("What is my name?")
        assert summary.splitlines()[0] in preview.messages[0].text
        assert preview.verdicts[0].reason == "summary"
        assert (await session(rt).send("What is my name?")).text


def weather_examples():
    # The model calls a tool only after it has seen examples.
    examples = []
    for city, weather in (("Paris", "sunny"), ("Tokyo", "rainy")):
        function = {"name": "get_weather", "arguments": {"city": city}}
        examples += [
            {"role": "user", "content": f"What is the weather in {city}?"},
            {"role": "assistant", "tool_calls": [{"id": city, "function": function}]},
            {"role": "tool", "tool_call_id": city, "content": weather},
            {"role": "assistant", "content": f"It is {weather} in {city}."},
        ]
    return examples


class Capital(BaseModel):
    city: Literal["Paris", "Rome", "Oslo"]
    is_sure: bool


async def test_an_answer_is_typed(sqlite):
    async with open_runtime(Agent(model(max_tokens=64)), storage=sqlite) as rt:
        reply = await session(rt).send("What is the capital of France?", output=Capital)
    print(f"Typed: {reply.output!r}")
    assert reply.output.city == "Paris"


async def test_a_tool_is_called_and_answered(sqlite):
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "snowy"

    async with open_runtime(Agent(model(max_tokens=64), tools=[get_weather]), storage=sqlite) as rt:
        await session(rt).append(weather_examples())
        reply = await session(rt).send("What is the weather in Berlin?")
    print(f"Called with {asked}: {reply.text!r}")
    assert asked == ["Berlin"]
    assert "snow" in reply.text


async def test_a_fact_from_a_hundred_turns_ago_is_in_the_prompt(sqlite):
    agent = Agent(model(), memory=SlidingWindow(3), recall=Recall(max_chars=120, timeout=30))
    async with open_runtime(agent, storage=sqlite) as rt:
        await session(rt).send("My dog is called Rex.")
        await session(rt).append(dialogue(100))
        preview = await session(rt).preview("What is my dog called?")
        reply = await session(rt).send("What is my dog called?")
    assert "My dog is called Rex." in preview.messages[-1].text
    print(f"Used the fact: {'Rex' in reply.text}: {reply.text!r}")


@pytest.mark.parametrize(
    "question",
    [
        "Explain why the sky is blue.",
        "Tell a short story about a dog who gets lost.",
        "My parcel is a week late. Write me a polite apology from the shop.",
        "How do I bake bread at home?",
        "What should I see on a weekend in London?",
    ],
)
async def test_the_estimate_for_a_cancelled_reply_is_within_30_percent(question):
    system = "You are a helpful assistant. You answer at length, in plain English."
    async with open_runtime(Agent(model(max_tokens=400), system=system), storage="memory://") as rt:
        chat = session(rt)
        async with chat.stream(question) as turn:
            text = ""
            async for piece in turn.text():
                if len(text := text + piece) > 200:
                    break
        said = (await chat.history())[-1].text
        [row] = await rt.charges("acme")
        capped = Agent(model(max_tokens=1), system=system)
        asked = (await session(rt, "again").send(question, agent=capped)).usage.input_tokens
    async with httpx.AsyncClient(trust_env=False) as http:
        tokenized = await http.post(URL.removesuffix("/v1") + "/tokenize", json={"content": said})
    answered = len(tokenized.json()["tokens"])
    print(f"Estimated {row.estimated}. The server counts {asked} in and {answered} out.")
    assert row.estimated == row.usage
    assert row.usage.input_tokens == pytest.approx(asked, rel=0.3)
    assert row.usage.output_tokens == pytest.approx(answered, rel=0.3)
