"""Speakers, redelivery and bursts over HTTP."""

from contextlib import contextmanager
from types import SimpleNamespace

import anyio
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


async def test_a_merged_turn_names_the_turn_that_answers_for_it():
    ended, go = [], anyio.Event()

    @contextmanager
    def observer(operation):
        yield SimpleNamespace(first_text=lambda: None, end=ended.append)

    async with serving(ScriptedModel([[go, "Ok."]]), observers=[observer]) as server:
        http, path = server.http, f"{CHAT}/turns"
        await http.post(path, json={"text": "a", "on_busy": "merge", "quiet": 60})
        await http.post(path, json={"text": "b", "on_busy": "merge"})
        assert '"merged_into":2' in (await http.get(f"{path}/1/events")).text
        merged = {"number": 1, "status": "merged", "reply": None, "error": None, "merged_into": 2}
        assert (await http.get(f"{path}/1")).json() == merged
        assert (await http.post(f"{path}/1/cancel")).json() == merged
        go.set()
        assert "Ok." in (await http.get(f"{path}/2/events")).text
        for body in ({"quiet": 1}, {"on_busy": "merge", "quiet": 61}):
            assert (await http.post(path, json={"text": "c", **body})).status_code == 400
    outcomes = [(each.status, each.reply is None) for each in ended if each.status]
    assert sorted(outcomes) == [("completed", False), ("merged", True)]
