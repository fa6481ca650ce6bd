"""The scripted server's /v1/responses, as OpenAI's own client sees it."""

import pytest

from runtime.testing import ScriptedServer, Thought
from runtime.values.messages import ToolCall

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

STEP = [Thought("Hm."), "Look", "ing.", ToolCall("c", "find", "{}")]
QUESTION = {"role": "user", "content": "Hi"}
RESULT = {"type": "function_call_output", "call_id": "c", "output": "Found."}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def client():
    from openai import AsyncOpenAI

    async with (
        ScriptedServer(lambda _: STEP, strict=True) as server,
        AsyncOpenAI(base_url=server.base_url, api_key="k", max_retries=0) as client,
    ):
        yield client


async def test_the_official_client_reads_a_stream_and_sends_its_items_back(client):
    async with client.responses.stream(model="m", input="Hi") as stream:
        async for event in stream:
            type(event).model_validate(event.to_dict(warnings=False))
        reply = await stream.get_final_response()
    assert reply.output_text == "Looking."
    assert [item.type for item in reply.output] == ["reasoning", "message", "function_call"]
    assert await client.responses.create(model="m", input=[QUESTION, *reply.output, RESULT])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda body: body.update(model="other"), "could not be decrypted"),
        (lambda body: body["input"][1].pop("encrypted_content"), "no sealed content"),
        (lambda body: body["input"].pop(2), "without the item that followed"),
        (lambda body: body["input"].pop(1), "not the item that came before"),
        (lambda body: body["input"].pop(), "has no result"),
        (lambda body: body["input"][2].pop("type"), "no type"),
        (lambda body: body["input"][3].update(name="a.b"), "name must be"),
        (lambda body: body.update(previous_response_id="r"), "stores nothing"),
        (lambda body: body.update(extra_body={"stop": "x"}), "Unknown parameter"),
    ],
)
async def test_a_strict_server_refuses_what_real_ones_do(client, spoil, words):
    from openai import BadRequestError

    reply = await client.responses.create(model="m", input="Hi")
    body = {"model": "m", "input": [QUESTION, *reply.to_dict()["output"], RESULT]}
    spoil(body)
    with pytest.raises(BadRequestError, match=words) as caught:
        await client.responses.create(**body)
    assert (caught.value.code == "invalid_encrypted_content") == ("decrypted" in words)
