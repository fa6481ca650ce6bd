"""One turn of each adapter against llama.cpp, with SmolLM2-135M. These prove the path only."""

import os

import pytest

from runtime import open_runtime
from tests.adapters.kits import adapted  # noqa: F401
from tests.kit import session
from tests.test_real_model import weather_examples

URL = os.environ.get("REAL_MODEL_URL")
pytestmark = [
    pytest.mark.anyio,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not URL, reason="REAL_MODEL_URL names no model server"),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_a_tool_is_called_and_answered(adapted):  # noqa: F811
    asked = []

    async def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "snowy"

    settings = {"temperature": 0, "max_tokens": 64}
    async with (
        adapted(URL, tools=[get_weather], settings=settings) as adapter,
        open_runtime(adapter, storage="memory://") as rt,
    ):
        await session(rt).append(weather_examples())
        reply = await session(rt).send("What is the weather in Berlin?")
    print(f"Called with {asked}: {reply}")
    assert asked == ["Berlin"]
    assert "snow" in reply.text
    assert reply.usage.input_tokens > reply.usage.output_tokens > 0
