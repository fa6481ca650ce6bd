import openai
import pytest

from runtime import Agent, AnthropicMessages, Fallback, InvalidInputError, ModelError, OpenAIChat
from runtime.server.sampling import with_sampling
from runtime.testing import ScriptedModel, ScriptedServer
from tests.server.kit import COMPLETIONS, asking, serving

pytestmark = pytest.mark.anyio

MEMORY = {"X-Conversation-Id": "chat"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def client(server, key="ann", headers=None):
    url = f"{server.url}/v1"
    return openai.AsyncOpenAI(base_url=url, api_key=key, default_headers=headers, max_retries=0)


def said(prompt):
    return [message.text for message in prompt.messages]


async def test_the_official_client_gets_a_memory_that_no_other_key_shares():
    model = ScriptedModel(["A1", "A2", "A3", "B1"])
    async with serving(model) as server:
        async with client(server, "ann", MEMORY) as ann:
            first = await ann.chat.completions.create(model="any", **asking("Q1"))
            await ann.chat.completions.create(model="any", **asking("Q2"))
            resent = [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": "Q1"},
                first.choices[0].message,
                {"role": "user", "content": [{"type": "text", "text": "Q3"}]},
            ]
            await ann.chat.completions.create(model="any", messages=resent)
            assert [each.id async for each in ann.models.list()] == ["scripted"]
        async with client(server, "bob", MEMORY) as bob:
            await bob.chat.completions.create(model="any", user="ann", **asking("Mine"))
        async with client(server, "wrong", MEMORY) as stranger:
            with pytest.raises(openai.AuthenticationError):
                await stranger.chat.completions.create(model="any", **asking())
    assert (first.choices[0].message.content, first.usage.total_tokens) == ("A1", 2)
    assert said(model.prompts[2]) == ["Be brief.", "Q1", "A1", "Q2", "A2", "Q3"]
    assert said(model.prompts[3]) == ["Mine"]


async def test_without_the_header_the_messages_are_the_prompt_and_nothing_is_kept():
    model = ScriptedModel(["One two three"])
    roles = ("system", "user", "assistant", "user")
    async with serving(model) as server, client(server) as ann:
        stream = await ann.chat.completions.create(
            model="any",
            messages=[{"role": role, "content": role} for role in roles],
            stream=True,
            stream_options={"include_usage": True},
        )
        *chunks, finish, usage = [chunk async for chunk in stream]
        assert await server.chat.runtime.scope("acme", "ann").sessions() == []
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "One two three"
    assert (finish.choices[0].finish_reason, usage.usage.completion_tokens) == ("stop", 3)
    assert said(model.prompts[0]) == [*roles]


async def test_a_failure_in_mid_stream_raises_in_the_client():
    model = ScriptedModel([["Half", ModelError("RAW", kind="unavailable")]])
    async with serving(model) as server, client(server) as ann:
        stream = await ann.chat.completions.create(model="any", stream=True, **asking())
        with pytest.raises(openai.APIError, match="The model is unavailable"):
            [chunk async for chunk in stream]


async def test_sampling_options_reach_the_provider_for_that_call_only():
    sampling = {"temperature": 0, "top_p": 0.5, "stop": ["x"], "seed": 7}
    async with ScriptedServer() as provider:
        agent = Agent(OpenAIChat("real", base_url=provider.base_url, max_tokens=100))
        async with serving(lambda key: agent) as server, client(server, "ann", MEMORY) as ann:
            for options in (
                {**sampling, "max_completion_tokens": 5, "n": 1, "presence_penalty": 0},
                {"max_tokens": 5000},
            ):
                await ann.chat.completions.create(model="any", **asking(), **options)
    first, second = (request.body for request in provider.requests)
    assert {name: first[name] for name in sampling} == sampling
    assert (first["max_tokens"], second["max_tokens"], "seed" in second) == (5, 100, False)


async def test_what_cannot_be_honoured_is_refused_by_name():
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]
    model = ScriptedModel()
    async with serving(model) as server:
        for name, value in (
            ("n", 2),
            ("tools", [{"type": "function"}]),
            ("response_format", {"type": "json_object"}),
            ("frequency_penalty", 0.5),
            ("novelty", 1),
            ("temperature", 0.5),
            ("top_p", 3),
            ("messages", image),
            ("messages", [{"role": "assistant", "content": "Hi"}]),
        ):
            body = {**asking(), name: value}
            answer = await server.http.post(COMPLETIONS, json=body, headers=MEMORY)
            assert answer.status_code == 400
            assert name in answer.json()["error"]["message"]
    assert model.prompts == []


def test_every_model_of_a_fallback_is_tuned_or_the_option_is_refused():
    url = "http://127.0.0.1:1"  # Never called.
    agent = Agent(Fallback([OpenAIChat("a", base_url=url), AnthropicMessages("b", base_url=url)]))
    assert [each.top_p for each in with_sampling(agent, {"top_p": 0.5}).model.models] == [0.5, 0.5]
    with pytest.raises(InvalidInputError, match="seed"):
        with_sampling(agent, {"seed": 1})
