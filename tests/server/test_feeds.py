from contextlib import asynccontextmanager

import httpx
import pytest

from runtime import Limits
from runtime.testing import ScriptedModel
from tests.kit import dialogue
from tests.server.kit import CHAT, bearer, connection, parse_events, read_until, serving, text_of

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def reading(server, path, last_id=None, key="ann", **params):
    """Give a function that returns the next events, up to the first with a name."""
    headers = bearer(key) | ({"Last-Event-ID": last_id} if last_id else {})
    target = str(httpx.URL(path, params=params))
    async with connection(server, "GET", target, headers=headers) as link:
        text, taken = await read_until(link, "\r\n\r\n"), 0
        assert text.startswith("HTTP/1.1 200"), text

        async def until(name):
            nonlocal text, taken
            while name not in (names := [each.name for each in parse_events(text)[taken:]]):
                text += (await link.receive()).decode()
            start, taken = taken, taken + names.index(name) + 1
            return parse_events(text)[start:taken]

        yield until


async def test_a_sessions_feed_resumes_from_any_event():
    async with serving(ScriptedModel("Hello there.")) as server:
        chat = server.session("chat")
        await chat.append(dialogue(1))
        async with reading(server, f"{CHAT}/feed") as until:
            [ready] = await until("ready")
        await chat.send("Better", replace=1, author="Dana")
        async with reading(server, f"{CHAT}/feed", ready.id, after=0) as until:
            _, started, *rest = await until("end")
            await chat.delete()
            await until("deleted")
        fields = {"turn": 2, "replaces": 1, "author": "Dana", "conversation": "chat"}
        assert started.data.items() >= fields.items()
        assert (started.data["question"]["text"], text_of(rest)) == ("Better", "Hello there.")
        async with reading(server, f"{CHAT}/feed", started.id) as until:
            assert [each.name for each in await until("deleted")] == ["ready", "deleted"]


async def test_a_feed_needs_a_key_and_shows_nothing_of_anothers_session():
    async with serving(ScriptedModel()) as server:
        await server.session("chat").append(dialogue(1))
        async with reading(server, f"{CHAT}/feed", after=0) as until:
            mine = (await until("turn"))[-1].id
        for path in (f"{CHAT}/feed", "/api/v1/changes", "/api/v1/feed?session=chat"):
            assert (await server.http.get(path, headers=bearer("wrong"))).status_code == 401
        for key, owner in (("bob", ("acme", "bob")), ("eve", ("rival", "ann"))):
            async with reading(server, "/api/v1/feed", mine, key, session="chat") as until:
                await server.chat.runtime.scope(*owner).session("chat").append(dialogue(1, first=7))
                assert text_of(await until("end")) == "a7"


async def test_changes_are_the_callers_own_and_resume_with_a_reset():
    async with serving(ScriptedModel()) as server:
        async with reading(server, "/api/v1/changes") as until:
            await until("ready")
            for other in (("acme", "bob"), ("rival", "ann")):
                await server.chat.runtime.scope(*other).session("theirs").append(dialogue(1))
            await server.session("chat").append(dialogue(1))
            [made] = await until("change")
        assert (made.data["kind"], made.data["session"]["conversation"]) == ("created", "chat")
        async with reading(server, "/api/v1/changes", made.id) as until:
            assert (await until("change"))[-1].data["kind"] == "reset"


async def test_one_connection_carries_several_sessions_and_the_list():
    async with serving(ScriptedModel()) as server:
        both = {"session": ["A/1", "b,c"], "changes": True}
        async with reading(server, "/api/v1/feed", **both) as until:
            await until("ready")
            await server.session("a/1").append(dialogue(1))
            events = await until("end")
            if "change" not in [each.name for each in events]:
                events += await until("change")
        assert {each.data["conversation"] for each in events} == {"a/1"}
        await server.session("b,c").append(dialogue(1, first=2))
        async with reading(server, "/api/v1/feed", events[-1].id, **both) as until:
            assert text_of(await until("end")) == "a2"

        # A tab that closes one conversation keeps its place in the other.
        position = next(each.data["position"] for each in events if each.name == "turn")
        async with reading(server, "/api/v1/feed", session="a/1", after=position) as until:
            assert text_of(await until("end")) == "a1"


async def test_a_bad_request_for_feeds_names_its_fault():
    async with serving(ScriptedModel(), limits=Limits(max_feeds=4)) as server:
        for params, last_id, status, word in (
            ({}, "", 400, "session"),
            ({"session": ["a", "A"]}, "", 400, "once"),
            ({"session": list("abcdefghijklmnopq")}, "", 400, "16"),
            ({"session": ["a", "b"], "after": "0"}, "", 400, "after"),
            ({"session": "a", "after": "7"}, "", 400, "turn 7"),
            ({"session": "a"}, "0,0", 400, "Last-Event-ID"),
            ({"changes": True}, "x", 400, "Last-Event-ID"),
            ({"session": list("abcd")}, "", 429, ""),
        ):
            headers = {"Last-Event-ID": last_id}
            response = await server.http.get("/api/v1/feed", params=params, headers=headers)
            assert (response.status_code, word in response.text) == (status, True), response.text


async def test_a_shutdown_ends_the_stream_at_once():
    async with serving(ScriptedModel()) as server:
        async with server.http.stream("GET", f"{CHAT}/feed") as response:
            server.chat.begin_shutdown()
            assert [each.name for each in parse_events((await response.aread()).decode())] == [
                "ready"
            ]
        assert (await server.http.get(f"{CHAT}/feed")).status_code == 503
