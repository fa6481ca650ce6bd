import pytest

from runtime import (
    LlmCall,
    ModelError,
    OpenAIChat,
    Prompt,
    PromptMessage,
    RateLimit,
    Role,
    llm_task,
    open_pool,
)
from runtime.testing import HttpError, ScriptedServer

pytestmark = pytest.mark.anyio


def ask(server, runs_in, **options):
    model = OpenAIChat("m", base_url=server.base_url, api_key="k", **options)
    call = LlmCall("s", model.render(Prompt((PromptMessage(Role.USER, "Hi"),))))
    return llm_task(model, call, runs_in=runs_in)


async def test_a_call_runs_in_a_process_and_its_429_reaches_the_pool():
    script = [HttpError(429, headers={"retry-after": "0"}), "Hello there", HttpError(401)]
    async with ScriptedServer(script) as server, open_pool() as pool:
        assert (await pool.run(ask(server, "process"))).message.text == "Hello there"
        assert pool.statistics().throttled == 1
        with pytest.raises(ModelError) as caught:
            await pool.run(ask(server, "process"))
        assert caught.value.kind == "auth"
        assert "In the worker" in caught.value.__notes__[0]


@pytest.mark.parametrize("runs_in", ["loop", "thread"])
async def test_calls_are_charged_to_their_endpoint(runs_in):
    async with ScriptedServer() as server, open_pool() as pool:
        group = pool.submit_group([ask(server, runs_in, rate_limit=RateLimit(max_in_flight=1))] * 3)
        (endpoint,) = pool.statistics().endpoints.values()
        assert (endpoint.running, endpoint.waiting) == (1, 2)
        assert [reply.message.text for reply in await group.result()] == ["You said: Hi"] * 3


async def test_retries_end_at_the_models_limit():
    refusal = HttpError(503, headers={"retry-after": "0"})
    async with ScriptedServer(lambda _: refusal) as server, open_pool() as pool:
        with pytest.raises(ModelError):
            await pool.run(ask(server, "loop", max_retries=2))
        assert len(server.requests) == 3
