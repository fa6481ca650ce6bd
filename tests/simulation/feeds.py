"""Readers of feeds. They move to another process at random, and whenever theirs fails."""

from contextlib import suppress

import trio

from runtime import ClosedError, EndEvent, SessionDeletedEvent, StorageError, TurnStartedEvent
from tests.simulation.callers import SESSIONS, Screen, connect
from tests.simulation.records import ShownTurn

# Virtual seconds after the last write, by which every feed has told of it.
CATCH_UP = 5


async def _keep_reading(world, name, read):
    while True:
        process, chat = await connect(world, name)
        with suppress(ClosedError, StorageError):
            await read(process.runtime.scope(*SESSIONS[name][:2]), chat)
        world.note("feed resumes", name)
        await world.dawdle(0.1, 0.1, 1)


async def follow_session(world, name):
    """Show the session from its first turn."""
    shown = world.records.shown_turns[name] = []
    position, screen = 0, Screen()

    async def read(_, chat):
        nonlocal position, screen
        async with chat.events(position) as feed:
            async for event in feed:
                position = str(event.position)
                world.note("feed", name, type(event).__name__, position)
                if isinstance(event, SessionDeletedEvent):
                    shown.clear()
                elif isinstance(event, TurnStartedEvent):
                    screen, question = Screen(), event.question and event.question.text
                    shown.append(ShownTurn(event.turn, question, event.replaces))
                else:
                    screen.take(event)
                    status = event.status if isinstance(event, EndEvent) else None
                    shown[-1] = shown[-1]._replace(status=status, words=screen.words)
                if world.happens("feed dropped", 0.2):
                    return

    await _keep_reading(world, name, read)


def _line(info):
    return info.turns, info.created_at, info.updated_at


async def list_sessions(me):
    return {each.conversation: _line(each) for each in await me.sessions()}


async def follow_list(world, name):
    """Keep a list of the sessions in that one's scope."""

    async def read(me, _):
        async with me.changes() as feed:
            lists = world.records.shown_lists
            lists[name] = await list_sessions(me)
            async for change in feed:
                world.note(f"change {change.kind}", name)
                if change.kind == "reset":
                    lists[name] = await list_sessions(me)
                elif change.kind == "deleted":
                    lists[name].pop(change.conversation, None)
                else:
                    lists[name][change.conversation] = _line(change.session)

    await _keep_reading(world, name, read)


async def record_stored_lists(world, names):
    await trio.sleep(CATCH_UP)
    for name in names:
        process, _ = await connect(world, name)
        me = process.runtime.scope(*SESSIONS[name][:2])
        world.records.stored_lists[name] = await list_sessions(me)
