import httpx
import openai
import pytest

from runtime import (
    Agent,
    AnthropicMessages,
    Fallback,
    Handler,
    InvalidInputError,
    ModelError,
    OpenAIChat,
)
from runtime.server.sampling import with_sampling
from runtime.testing import ScriptedModel, ScriptedServer
from tests.server.frontends.kit import PNG_URL
from tests.server.kit import COMPLETIONS, asking, bearer, make_app, serving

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
            ("tool_choice", "required"),
            ("tool_choice", {"type": "function", "function": {"name": "search"}}),
            ("tool_choice", {"type": "allowed_tools", "allowed_tools": {"mode": "required"}}),
            ("function_call", {"name": "search"}),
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


async def test_tools_that_are_only_offered_and_hints_to_a_provider_are_ignored():
    search = {"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [search]}}
    model = ScriptedModel("Hello")
    async with serving(model, client_tools=True) as server, client(server, "ann", MEMORY) as ann:
        for fields in (
            {"tools": [search]},
            {"tools": [search], "tool_choice": "auto", "parallel_tool_calls": True},
            {"tools": [search], "tool_choice": allowed},
            {"functions": [search["function"]], "function_call": "none"},
            {"safety_identifier": "u1", "prompt_cache_key": "k", "prompt_cache_retention": "24h"},
        ):
            answer = await ann.chat.completions.create(model="any", **asking(), **fields)
            assert answer.choices[0].message.content == "Hello"
    assert not any(prompt.tools for prompt in model.prompts)


async def test_the_listed_model_can_be_retrieved_and_responses_names_the_route_to_use():
    agent = Agent(OpenAIChat("org/model", base_url="http://127.0.0.1:1"))  # Never called.
    async with serving(agent) as server, client(server) as ann:
        assert [await ann.models.retrieve("org/model")] == (await ann.models.list()).data
        with pytest.raises(openai.NotFoundError, match="org/model"):
            await ann.models.retrieve("other")
        with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
            await ann.responses.create(model="any", input="Hi")
        with pytest.raises(openai.AuthenticationError):
            await ann.with_options(api_key="wrong").models.retrieve("org/model")


async def test_a_hosts_own_responses_and_model_routes_are_not_shadowed():
    app, _ = make_app(ScriptedModel())
    app.post("/v1/responses")(lambda: "mine")
    app.get("/v1/models/{name}")(lambda name: name)
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, headers=bearer("ann")) as http:
        assert (await http.post("http://app/v1/responses")).json() == "mine"
        assert (await http.get("http://app/v1/models/own")).json() == "own"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("headers", "calls", "questions"),
    [(MEMORY, 1, 1), ({**MEMORY, "Idempotency-Key": "k"}, 2, 1), ({}, 2, 0)],
    ids=["no key", "key", "stateless"],
)
async def test_the_client_retries_only_where_that_cannot_store_a_question_twice(
    headers, calls, questions, stream
):
    model = ScriptedModel(lambda prompt: ModelError("RAW", kind="timeout"))
    async with serving(model) as server, client(server, "ann", headers) as ann:
        create = ann.with_options(max_retries=1).chat.completions.create
        with pytest.raises(openai.InternalServerError):
            await create(model="any", stream=stream, **asking())
        stored = [each for each in await server.session("chat").history() if each.role == "user"]
    assert (len(model.prompts), len(stored)) == (calls, questions)


@pytest.mark.parametrize("headers", [MEMORY, {}], ids=["conversation", "stateless"])
async def test_the_host_can_keep_a_clients_system_messages_out_of_the_prompt(headers):
    model = ScriptedModel()
    options = {"client_instructions": False, "options": lambda: {"instructions": "In euros."}}
    rules = [{"role": role, "content": "Be a pirate."} for role in ("system", "developer")]
    content = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": PNG_URL}}]
    async with serving(model, **options) as server, client(server, "ann", headers) as ann:
        messages = [*rules, {"role": "user", "content": content}]
        await ann.chat.completions.create(model="any", messages=messages)
        with pytest.raises(openai.BadRequestError, match="ignores system messages"):
            await ann.chat.completions.create(model="any", messages=rules)
    (prompt,) = model.prompts
    assert (said(prompt), len(prompt.attachments)) == (["In euros.", "Hi"], 1)


def refund(amount: int) -> str:
    """Pay money back."""


async def body(turn):
    turn.text("Hello")


WITH_TOOLS = Agent(ScriptedModel(record=False), tools=[refund])


@pytest.mark.parametrize(
    ("agent", "options", "at_start", "in_all"),
    [
        (WITH_TOOLS, {}, 1, 1),
        (Handler(body), {}, 1, 1),
        (lambda key: WITH_TOOLS, {}, 0, 1),
        (ScriptedModel(record=False), {}, 0, 0),
        (WITH_TOOLS, {"client_instructions": True}, 0, 0),
        (WITH_TOOLS, {"client_instructions": False}, 0, 0),
        (WITH_TOOLS, {"routes": ["sessions"]}, 0, 0),
    ],
)
async def test_a_host_that_has_not_chosen_is_warned_once_if_its_agent_has_tools(
    agent, options, at_start, in_all, caplog
):
    async with serving(agent, **options) as server:
        assert caplog.text.count("client_instructions=False") == at_start
        for _ in range(2):
            await server.http.post(COMPLETIONS, json=asking(), headers=MEMORY)
    assert caplog.text.count("client_instructions=False") == in_all


def test_every_model_of_a_fallback_is_tuned_or_the_option_is_refused():
    url = "http://127.0.0.1:1"  # Never called.
    agent = Agent(Fallback([OpenAIChat("a", base_url=url), AnthropicMessages("b", base_url=url)]))
    assert [each.top_p for each in with_sampling(agent, {"top_p": 0.5}).model.models] == [0.5, 0.5]
    with pytest.raises(InvalidInputError, match="seed"):
        with_sampling(agent, {"seed": 1})
