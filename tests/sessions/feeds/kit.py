from contextlib import asynccontextmanager

from runtime import EndEvent, SessionDeletedEvent, TextEvent, TurnStartedEvent, open_runtime


@asynccontextmanager
async def two_runtimes(agent, storage, **options):
    async with (
        open_runtime(agent, storage=storage, **options) as one,
        open_runtime(agent, storage=storage, **options) as two,
    ):
        yield one, two


async def until(feed, kind=EndEvent):
    events = []
    while not events or not isinstance(events[-1], kind):
        events.append(await anext(feed))
    return events


def told(events):
    """The events in a word each. The pieces of a text are joined."""
    words, in_text = [], False
    for event in events:
        if isinstance(event, TextEvent):
            words.append(words.pop() + event.text if in_text else event.text)
        elif isinstance(event, TurnStartedEvent):
            words.append(f"{event.turn}:{event.question.text if event.question else ''}")
        elif isinstance(event, EndEvent):
            words.append(event.status.value)
        elif isinstance(event, SessionDeletedEvent):
            words.append("deleted")
        else:
            words.append(type(event).__name__.removesuffix("Event"))
        in_text = isinstance(event, TextEvent)
    return words


def says(role, text, **more):
    return [{"role": role, "content": text, **more}]


async def change(feed):
    found = await anext(feed)
    return found.kind, found.conversation
