import pytest

from runtime.testing import ScriptedModel
from tests.kit import dialogue, texts
from tests.server.kit import CHAT, serving

pytestmark = pytest.mark.anyio


async def test_a_front_end_edits_regenerates_and_forks():
    async with serving(ScriptedModel(["One.", "Two."])) as server:
        http = server.http
        await server.session("chat").append(dialogue(2))
        edited = await http.post(f"{CHAT}/turns", json={"text": "Better.", "replace": 1})
        assert (edited.status_code, edited.json()["number"]) == (202, 3)
        await http.get(f"{CHAT}/turns/3/events")
        for _ in range(2):
            again = await http.post(f"{CHAT}/regenerate", headers={"Idempotency-Key": "a"})
            assert (again.status_code, again.json()["number"]) == (202, 4)
        await http.get(f"{CHAT}/turns/4/events")

        page = (await http.get(f"{CHAT}/messages")).json()
        assert [each["text"] for each in page["messages"]] == ["Better.", "Two."]
        assert page["next_before"] is None
        page = (await http.get(f"{CHAT}/messages", params={"replaced": True})).json()
        links = [(m["turn"], m["replaces"], m["replaced_by"]) for m in page["messages"][::2]]
        assert links == [(1, None, 4), (2, None, 4), (3, 1, 4), (4, 3, None)]

        forked = await http.post(f"{CHAT}/fork", json={"conversation": "Plan/B"})
        assert (forked.status_code, forked.json()) == (201, {"conversation": "plan/b"})
        assert texts(await server.session("plan/b").history()) == ["Better.", "Two."]

        for route, body, status in (
            ("fork", {"conversation": "plan/b"}, 409),
            ("fork", {"conversation": ".."}, 400),
            ("regenerate", {"turn": 2}, 409),
            ("regenerate", {"turn": 9}, 404),
            ("turns", {"text": "x", "replace": 0}, 400),
        ):
            assert (await http.post(f"{CHAT}/{route}", json=body)).status_code == status
