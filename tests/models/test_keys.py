"""A key can be a function, on every model that has a key."""

import pickle
import threading
from functools import partial

import anyio
import pytest

from runtime import InvalidInputError, ModelError, OpenAIChat, OpenAIEmbeddings
from runtime.models import HttpConnections
from runtime.testing import ScriptedServer
from tests.models.peers import HELLO, Canned, ask
from tests.models.sdk_types import MODELS

pytestmark = pytest.mark.anyio

URL = "http://127.0.0.1:1/v1"


def token_for(account="main"):
    return f"token-of-{account}"


async def async_token():
    return " renewed\n"


@pytest.mark.parametrize("model_class", MODELS)
async def test_each_request_has_the_current_token(model_class):
    tokens = iter(["expired", "renewed"])
    async with ScriptedServer("Hi", api_key="renewed") as server, HttpConnections() as connections:
        model = model_class("m", base_url=server.base_url, api_key=lambda: next(tokens))
        endpoint = model.endpoint
        with pytest.raises(ModelError, match="401"):
            await ask(connections, model)
        assert (await ask(connections, model)).message.text == "Hi"
        assert model.endpoint == endpoint
        for function in (async_token, lambda: async_token()):
            model = model_class("m", base_url=server.base_url, api_key=function)
            assert (await ask(connections, model)).message.text == "Hi"


async def test_embeddings_take_a_function_too():
    connections = Canned([b'{"data": [{"embedding": [1]}]}'])
    await OpenAIEmbeddings("e", base_url=URL, api_key=async_token).embed(["a"], connections)
    assert connections.sent_headers["authorization"] == "Bearer renewed"


@pytest.mark.parametrize("model_class", [*MODELS, OpenAIEmbeddings])
def test_the_function_names_the_account_and_the_model_stays_picklable(model_class):
    functions = [token_for, async_token, partial(token_for, "a"), partial(token_for, account="b")]
    models = [model_class("m", api_key=each) for each in (*functions, "")]
    assert len({model.endpoint for model in models}) == len(models)
    assert pickle.loads(pickle.dumps(models[0])) == models[0]
    assert model_class("m", api_key=partial(token_for, "a")).endpoint == models[2].endpoint
    # As when a factory builds the model anew for each turn.
    assert len({model_class("m", api_key=lambda n=n: str(n)).endpoint for n in range(3)}) == 1
    with pytest.raises(InvalidInputError, match="api_key"):
        model_class("m", api_key=7)


async def test_an_error_hides_the_token():
    model = OpenAIChat("m", base_url=URL, api_key=token_for)
    with pytest.raises(ModelError, match=r"Bad key \*\*\*"):
        await ask(Canned([b"Bad key token-of-main"], 401), model)


async def test_a_header_that_is_given_replaces_the_function():
    connections, headers = Canned([HELLO]), {"Authorization": "Token x"}
    await ask(
        connections, OpenAIChat("m", base_url=URL, api_key=lambda: 1 / 0, extra_headers=headers)
    )
    assert connections.sent_headers["authorization"] == "Token x"


@pytest.mark.parametrize(
    ("function", "words", "retryable"),
    [
        (lambda: {}["s3cret"], "raised KeyError", True),
        (anyio.sleep_forever, "no key in 0.01 s", True),
        *((lambda key=key: key, "must return", False) for key in (None, " ", "s3cret\r\nx: y")),
    ],
)
async def test_a_function_that_gives_no_key_fails_the_attempt(function, words, retryable):
    timeout = 0.01 if function is anyio.sleep_forever else 60
    model = OpenAIChat("m", base_url=URL, api_key=function, first_token_timeout=timeout)
    with pytest.raises(ModelError, match=words) as caught:
        await ask(Canned([HELLO]), model)
    assert (caught.value.kind, caught.value.retryable) == ("auth", retryable)
    assert "s3cret" not in str(caught.value)


async def test_a_sync_function_does_not_block_the_loop():
    threads = []
    model = OpenAIChat(
        "m", base_url=URL, api_key=lambda: threads.append(threading.get_ident()) or "k"
    )
    await ask(Canned([HELLO]), model)
    assert threads != [threading.get_ident()]
