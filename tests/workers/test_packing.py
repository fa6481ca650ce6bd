import pickle
from dataclasses import dataclass

import pytest

from runtime import AnthropicMessages, OpenAIChat, OpenAIResponses, RateLimit
from runtime.testing import ScriptedModel
from runtime.workers.packing import ModelPacker
from tests.workers.models import Obedient


class PlainSubclass(OpenAIChat):
    pass


def local_model():
    @dataclass(frozen=True)
    class Local(Obedient):
        pass

    return Local()


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses, AnthropicMessages])
def test_the_built_in_models_are_sent_whole(kind):
    model = kind(
        "m",
        api_key="key",
        extra_headers={"x-trace": "1"},
        extra_body={"metadata": {"tags": ["a", 1.5, None]}},
        rate_limit=RateLimit(max_in_flight=3),
    )
    assert vars(pickle.loads(ModelPacker().pack(model))) == vars(model)


@pytest.mark.parametrize(
    "model",
    [
        ScriptedModel(),
        PlainSubclass("m"),
        OpenAIChat("m", api_key=str),
        Obedient(extra=[]),
        Obedient(extra=(ScriptedModel(),)),
        Obedient(extra=print),
        local_model(),
    ],
)
def test_a_model_that_is_more_than_data_is_not_sent(model):
    assert ModelPacker().pack(model) is None


def test_a_new_model_never_gets_the_bytes_of_one_that_is_gone():
    packer = ModelPacker()
    for number in range(1000):
        assert pickle.loads(packer.pack(Obedient(number))).extra == number
