from urllib.parse import quote

import pytest

from runtime.testing import ScriptedModel
from tests.files import image
from tests.server.kit import CHAT, COMPLETIONS, GATEWAY, asking, bearer, serving

pytestmark = pytest.mark.anyio

BODIES = {
    "Renaming": {"title": "Taken"},
    "Question": {"text": "Hi"},
    "PreviewQuestion": {"text": "Hi"},
    "Forking": {"conversation": "copy"},
    "Regeneration": {},
    "NewTurn": {"text": "Hi"},
    "GatewayQuestion": {"query": "Hi", "session_id": "NAME"},
    "CallChoice": {"id": "1"},
    "Denial": {"id": "1"},
    "CallAnswer": {"id": "1", "result": "Hi"},
    "ChatRequest": asking(),
}


def requests_of(document, name):
    """A valid request for each operation. Those that would make the session come last."""
    found = []
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            body = None
            if content := operation.get("requestBody", {}).get("content"):
                body = dict(BODIES[content["application/json"]["schema"]["$ref"].split("/")[-1]])
                if "session_id" in body:
                    body["session_id"] = name
            if path.endswith("/search"):
                found.append((method, f"{path}?q=secret", None))
                found.append((method, f"{path}?q=secret&conversation={name}", None))
            # A feed's answer never ends, so test_feeds.py has its isolation.
            elif path not in ("/health", "/ready") and not path.endswith(("/feed", "/changes")):
                parts = {"conversation": name, "number": 1, "id": image().id, "model": "scripted"}
                found.append((method, path.format(**parts), body))
    return sorted(found, key=lambda each: each[1].endswith(("turns", "stream", "completions")))


async def test_no_route_reads_or_changes_anything_without_the_owners_key():
    model = ScriptedModel()
    async with serving(model) as server:
        mine = server.session("mine")
        await mine.send("SECRET", attachments=[image()])
        await mine.rename("SECRET")
        scope = server.chat.runtime.scope("acme", "ann")
        before = await mine.history(), await scope.sessions()
        document = (await server.http.get("/openapi.json")).json()
        assert len(requests_of(document, "mine")) > 20
        del server.http.headers["Authorization"]

        async def ask(headers, name, method, path, body):
            headers = {**headers, "X-Conversation-Id": name}
            return await server.http.request(method, path, json=body, headers=headers)

        for request in requests_of(document, "mine"):
            for headers in ({}, bearer("wrong")):
                assert (await ask(headers, "mine", *request)).status_code == 401
        assert len(model.prompts) == 1

        pairs = [*zip(requests_of(document, "mine"), requests_of(document, "none"), strict=True)]
        # An append makes the session, so it comes after the routes that expect none.
        pairs.sort(key=lambda pair: pair[0][0] == "post" and pair[0][1].endswith("messages"))
        for key in ("bob", "eve"):
            for real, absent in pairs:
                first = await ask(bearer(key), "mine", *real)
                second = await ask(bearer(key), "none", *absent)
                assert first.status_code == second.status_code != 401
                assert "SECRET" not in first.text
                if not real[1].endswith(("turns", "completions")):
                    assert first.text == second.text
        assert (await mine.history(), await scope.sessions()) == before
    assert "SECRET" not in repr(model.prompts[1:])


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_any_name_works_on_every_route():
    async with serving(ScriptedModel()) as server:
        for name in ("订单/42", "a/turns/1", "x/messages", "100% ?#", "/a/../"):
            path = f"/api/v1/sessions/{quote(name, safe='')}"
            await server.http.post(GATEWAY, json={"query": "1", "session_id": name})
            header = {"X-Conversation-Id": quote(name)}
            await server.http.post(COMPLETIONS, json=asking("2"), headers=header)
            assert (await server.http.post(f"{path}/turns", json={"text": "3"})).json()[
                "number"
            ] == 3
            assert "event: end" in (await server.http.get(f"{path}/turns/3/events")).text
            assert len((await server.http.get(f"{path}/messages")).json()["messages"]) == 6
            assert (await server.http.patch(path, json={"title": "题"})).status_code == 204
            (listed,) = (await server.http.get("/api/v1/sessions")).json()["sessions"]
            assert (listed["conversation"], listed["title"]) == (name, "题")
            assert [(await server.http.delete(path)).status_code for _ in "12"] == [204, 404]
        for name in ("..", "a" * 129, "a\n"):
            refused = await server.http.post(GATEWAY, json={"query": "1", "session_id": name})
            assert refused.status_code == 400
        await server.session("a").send("Hi")
        assert (await server.http.delete("/api/v1/sessions/a%0A")).status_code == 400


async def test_search_finds_the_callers_messages_in_one_session_or_all():
    async with serving(ScriptedModel(lambda prompt: "Noted.")) as server:

        async def search(**params):
            return await server.http.get("/api/v1/search", params=params)

        await server.session("chat").send("My locker is 4417")
        await server.session("订单/1").send("Two lockers, 储物柜")
        assert len((await search(q="locker")).json()["hits"]) == 2
        assert len((await search(q="locker", limit=1)).json()["hits"]) == 1
        (hit,) = (await search(q='"locker* (', conversation="chat")).json()["hits"]
        stored = (await server.http.get(f"{CHAT}/messages")).json()["messages"][0]
        assert all(hit[name] == stored[name] for name in ("id", "turn", "role", "text"))
        assert (await search(q="储物")).json()["hits"][0]["conversation"] == "订单/1"
        await server.http.delete(CHAT)
        assert (await search(q="4417")).json() == {"hits": []}
        for wrong in ({"q": ""}, {"q": "a" * 1001}, {"limit": 201}, {"conversation": ""}):
            assert (await search(**{"q": "locker", **wrong})).status_code == 400


async def test_pages_cover_everything_once():
    async with serving(ScriptedModel()) as server:
        for number in range(5):
            await server.session("chat").send(f"q{number}")
            await server.session(f"s{number}").send("Hi")

        async def walk(path, field, cursor):
            pages = [(await server.http.get(path, params={"limit": 2})).json()]
            while (at := pages[-1][f"next_{cursor}"]) is not None:
                pages.append((await server.http.get(path, params={"limit": 2, cursor: at})).json())
            return [page[field] for page in pages]

        history = await walk(f"{CHAT}/messages", "messages", "before")
        sessions = await walk("/api/v1/sessions", "sessions", "offset")
    assert [[each["turn"] for each in page[::2]] for page in history] == [[4, 5], [2, 3], [1]]
    assert (
        len({each["conversation"] for page in sessions for each in page}) == 2 * len(sessions) == 6
    )
