import pytest

from runtime import AnthropicMessages, ModelError
from runtime.errors import ErrorKind
from runtime.models import HttpConnections
from runtime.testing import ScriptedServer
from runtime.testing.anthropic import AnthropicFormat
from tests.models.peers import ask

USER = {"role": "user", "content": "u"}
USE = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "r"}]}
THOUGHT = {"type": "thinking", "thinking": "t", "signature": "forged"}


def tool_round(*blocks):
    return [{"role": "assistant", "content": [*blocks]}, RESULT]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": tool_round(USE)}, "begin and end"),
        ({"messages": [USER, *tool_round({"type": "text", "text": " "}, USE)]}, "blank"),
        ({"messages": [USER, *tool_round({**USE, "id": "a:b"})]}, "character"),
        ({"messages": [USER, *tool_round(USE) * 2]}, "same id"),
        ({"messages": [USER, *tool_round(THOUGHT, USE)]}, "signature"),
        ({"tools": []}, "need tools"),
        ({"tools": [{"name": "f", "cache_control": {}}] * 5}, "four"),
        ({"thinking": {"type": "enabled"}}, "start with a thinking"),
    ],
)
def test_each_of_anthropics_rules_refuses_a_request(change, reason):
    body = {"max_tokens": 1, "tools": [{"name": "f"}], "messages": [USER, *tool_round(USE)]}
    AnthropicFormat(body).read_prompt(strict=True)
    with pytest.raises(ValueError, match=reason):
        AnthropicFormat(body | change).read_prompt(strict=True)


@pytest.mark.anyio
@pytest.mark.parametrize("before", [[], ["Hi"]])
async def test_a_scripted_error_keeps_its_kind(before):
    kinds = [kind for kind in ErrorKind if kind != "incomplete"]
    script = [[*before, ModelError("No.", kind=kind)] for kind in kinds]
    async with ScriptedServer(script) as server, HttpConnections() as connections:
        for kind in kinds:
            with pytest.raises(ModelError) as caught:
                await ask(connections, AnthropicMessages("m", base_url=server.base_url))
            assert caught.value.kind == kind
