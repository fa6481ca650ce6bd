"""A body with very many faults is refused for its first few."""

import pytest
from pydantic import ValidationError

from runtime.server.decisions import CallAnswer
from runtime.server.openai_shapes import ChatRequest
from runtime.server.turns import NewTurn
from runtime.testing import ScriptedModel
from tests.server.kit import CHAT, COMPLETIONS, asking, serving

MANY = [0] * 1000
FIELDS = {f"f{number}": 0 for number in range(1000)}


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        (ChatRequest, {"messages": MANY}),
        (ChatRequest, asking(MANY)),
        (ChatRequest, {"messages": [{"role": "assistant", "tool_calls": MANY}]}),
        (ChatRequest, asking(stop=MANY)),
        (ChatRequest, asking(stream_options=FIELDS)),
        (NewTurn, {**FIELDS, "text": "Hi"}),
        (CallAnswer, {"id": "c", "result": [float("nan")] * 1000, "is_error": 0}),
    ],
)
def test_the_faults_that_are_gathered_do_not_grow_with_the_body(shape, body):
    with pytest.raises(ValidationError) as raised:
        shape.model_validate(body)
    assert raised.value.error_count() <= 20


@pytest.mark.anyio
async def test_the_refusal_names_the_first_fault():
    async with serving(ScriptedModel([])) as server:
        unknown = await server.http.post(f"{CHAT}/turns", json={**FIELDS, "text": "Hi"})
        wrong = await server.http.post(COMPLETIONS, json={"messages": MANY})
    assert (unknown.status_code, unknown.json()["error"]["param"]) == (400, "f0")
    assert (wrong.status_code, wrong.json()["error"]["param"]) == (400, "messages.0")
