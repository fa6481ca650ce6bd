"""Feeds on each storage that processes can share."""

import anyio
import pytest

from runtime import Actor, Agent, EndEvent, Tool
from runtime.storage.news import PRESENCE, News, NewsKind, scope_path
from runtime.storage.session_writes import Append
from runtime.storage.urls import open_storage
from runtime.testing import ScriptedModel
from runtime.values.keys import SessionKey
from runtime.values.messages import PromptMessage, Role
from runtime.values.records import NewMessage
from tests.kit import call, dialogue, session
from tests.sessions.feeds.kit import change, says, told, two_runtimes

pytestmark = pytest.mark.anyio


class Reminder(Actor):
    def __init__(self, chat):
        self.chat = chat

    async def receive(self, text):
        await self.chat.append(says("assistant", text))


async def test_a_reader_that_is_dropped_at_every_event_sees_each_turn_once(database):
    def look() -> str:
        """Look the order up."""
        return "Shipped."

    model = ScriptedModel(["Hello there.", call("look"), "It has shipped.", "Bye now."])
    async with two_runtimes(Agent(model, tools=[Tool(look)]), database) as runtimes:
        one, two = runtimes

        async def talk():
            await session(one).send("Hi")
            await session(two).send("Where?")
            actor = await two.actors.spawn(lambda: Reminder(session(two)))
            await actor.ask("Still there?")
            await session(one).send("Bye")

        async with session(one).events() as feed:
            position = feed.position
        events = []
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(talk)
            while not (events and isinstance(events[-1], EndEvent) and position.turn == 4):
                async with session(runtimes[len(events) % 2]).events(str(position)) as feed:
                    events.append(await anext(feed))
                position = events[-1].position
    assert told(events) == [
        *("1:Hi", "Hello there.", "completed"),
        *("2:Where?", "ToolCall", "ToolResult", "It has shipped.", "completed"),
        *("3:", "Still there?", "completed"),
        *("4:Bye", "Bye now.", "completed"),
    ]


async def test_both_feeds_hear_of_what_another_process_does_in_their_scope(database):
    async with (
        two_runtimes(Agent(ScriptedModel()), database) as (one, two),
        one.scope("acme", "u1").changes() as changes,
        session(one).events() as events,
    ):
        await session(two, user="u10").append(dialogue(1))
        await session(two, tenant="rival").append(dialogue(1))
        await session(two).append(dialogue(1))
        assert await change(changes) == ("created", "chat")
        assert told([await anext(events) for _ in range(3)]) == ["1:q1", "a1", "completed"]
        await session(two).rename("Orders")
        renamed = await anext(changes)
        assert (renamed.kind, renamed.session.title) == ("renamed", "Orders")
        await session(two).append(says("user", "x" * 600_000) * 2)  # A bulk write.
        updated = await anext(changes)
        assert (updated.kind, updated.session.turns) == ("updated", 3)
        assert [(await anext(events)).position.turn for _ in range(4)] == [2, 2, 3, 3]
        await session(two).delete()
        assert await change(changes) == ("deleted", "chat")
        assert told([await anext(events)]) == ["deleted"]


async def test_news_is_left_only_for_living_watchers_and_is_taken_once(database):
    key = SessionKey("acme", "é", "api", "a b")
    write = Append(key, [NewMessage(PromptMessage(Role.USER, "Hi"))], 1)
    async with open_storage(database) as storage:
        for process in (1, 2, 3, 4):
            beat = await storage.beat(process, 1 if process == 3 else 1000)
            assert await storage.take_news(process) is None
            for _ in range(2):
                await storage.watch(process, [PRESENCE, scope_path(key)], [])
        await storage.watch(2, [], [scope_path(key)])
        await storage.commit(1, [write])
        await storage.claims_of_silent(beat.at + 100)
        await storage.retire(4)
        taken = [await storage.take_news(process) for process in (1, 1, 2, 3, 4)]
        assert taken == [[News(key, NewsKind.CREATED)], [], [], None, None]
        for process in (3, 4):
            await storage.watch(process, [PRESENCE], [])
            assert await storage.take_news(process) == []
