"""A bot behind a chat platform's webhook: it answers a burst once, and posts each answer once.

The platform delivers every update twice, and the bot restarts in the middle of a burst. The model
is scripted, so this needs no key.
"""

from tempfile import TemporaryDirectory
from typing import NamedTuple

import anyio

from runtime import Agent, ClosedError, Resume, SessionKey, Turn, open_runtime
from runtime.testing import ScriptedModel


class Update(NamedTuple):
    id: str
    group: str
    sender: str
    text: str


def script(prompt):
    return f"I have read these:\n{prompt.messages[-1].text}"


AGENT = Agent(ScriptedModel(script))
posted = []


async def post_reply(key: SessionKey, turn: Turn) -> None:
    """Every delivery calls this. So does the runtime, for a turn that it adopts."""
    try:
        reply = await turn.result()
    except ClosedError:
        return  # The turn goes on in the next process, whose `on_resume` posts it.
    if not reply.is_repeat:
        posted.append(reply.text)
        print(f"To {key.conversation}: {reply.text}\n")


async def on_webhook(rt, tasks, update: Update) -> None:
    """The message is stored when this returns, so the platform can then be given its 200."""
    chat = rt.scope("acme", "groups").session(update.group)
    turn = await chat.start(
        update.text, author=update.sender, request_id=update.id, on_busy="merge", quiet=1.5
    )
    tasks.start_soon(post_reply, chat.key, turn)


def open_bot(storage):
    return open_runtime(AGENT, storage=storage, resume=Resume("bot", on_resume=post_reply))


LUNCH = [
    Update("1", "team", "Dana", "Book us a table."),
    Update("2", "team", "Dana", "For four."),
    Update("3", "team", "Eli", "Five, I am coming too."),
]
TAXI = [Update("4", "team", "Eli", "And a taxi."), Update("5", "team", "Dana", "At noon.")]


async def first_run(storage):
    async with anyio.create_task_group() as late, open_bot(storage) as rt:
        async with anyio.create_task_group() as tasks:
            for update in LUNCH * 2:
                await on_webhook(rt, tasks, update)
        for update in TAXI:
            await on_webhook(rt, late, update)
        print("Restarting, with two messages unanswered.\n")


async def second_run(storage):
    async with open_bot(storage) as rt, anyio.create_task_group() as tasks:
        for update in LUNCH + TAXI:
            await on_webhook(rt, tasks, update)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        for run in (first_run, second_run):
            anyio.run(run, f"sqlite:///{folder}/chats.db")
    # Each message was answered, and in only one post.
    assert all("".join(posted).count(update.text) == 1 for update in LUNCH + TAXI)
