"""Speakers, redelivery and bursts over HTTP."""

import pytest

from runtime.testing import ScriptedModel
from tests.kit import texts
from tests.server.kit import CHAT, COMPLETIONS, GATEWAY, serving

pytestmark = pytest.mark.anyio
REPLAYED = "Idempotent-Replayed"


async def test_every_route_keeps_the_author_and_marks_a_repeat():
    model = ScriptedModel("Ok.")
    async with serving(model) as server:
        for number, (path, body) in enumerate(
            [
                (f"{CHAT}/messages", {"text": "a", "author": "Dana"}),
                (f"{CHAT}/turns", {"text": "b", "author": "Eli"}),
                (GATEWAY, {"query": "c", "author": "Fay", "session_id": "chat"}),
                (COMPLETIONS, {"messages": [{"role": "user", "content": "d", "name": "Gus"}]}),
            ]
        ):
            headers = {"Idempotency-Key": str(number), "X-Conversation-Id": "chat"}
            both = [await server.http.post(path, json=body, headers=headers) for _ in range(2)]
            assert all(each.is_success for each in both)
            assert [each.headers.get(REPLAYED) for each in both] == [None, "true"]
        messages = (await server.http.get(f"{CHAT}/messages")).json()["messages"]
        authors = [each["author"] for each in messages if each["role"] == "user"]
        assert authors == ["Dana", "Eli", "Fay", "Gus"]
        assert texts(model.prompts[-1])[-1] == '"Gus": d'
        refused = await server.http.post(f"{CHAT}/turns", json={"text": "e", "author": " "})
        assert refused.status_code == 400
