"""A nightly job that brings every session's summary up to date, a few sessions at a time.

It runs on a scripted model and a scratch database. Use `OpenAIChat` and your own URL instead.
"""

from tempfile import TemporaryDirectory

import anyio

from runtime import Agent, RollingSummary, SessionKey, SessionRuntimeError, open_runtime
from runtime.testing import ScriptedModel

AT_ONCE = 4


async def fill(storage: str) -> None:
    """Stand in for the application, which by day makes no call for a summary."""
    async with open_runtime(Agent(ScriptedModel()), storage=storage) as rt:
        for user, turns in (("ann", 40), ("bob", 3), ("cy", 25)):
            messages = [
                {"role": role, "content": f"{text} order {n}"}
                for n in range(turns)
                for role, text in (("user", "Find"), ("assistant", "I found"))
            ]
            await rt.scope("acme", user).session("orders").append(messages)


async def summarize_all(storage: str) -> None:
    model = ScriptedModel("The user had many orders looked up.")
    agent = Agent(model, memory=RollingSummary(model=model))
    room = anyio.Semaphore(AT_ONCE)

    async def summarize(key: SessionKey) -> None:
        chat = rt.scope(key.tenant, key.user, key.source).session(key.conversation)
        try:
            print(f"{key.user}: {await chat.summarize() or 'too short to need a summary'}")
        except SessionRuntimeError as error:  # The next run takes it up where it stopped.
            print(f"{key.user} failed: {error}")
        finally:
            room.release()

    async with open_runtime(agent, storage=storage) as rt, anyio.create_task_group() as tasks:
        async for key in rt.session_keys():
            await room.acquire()
            tasks.start_soon(summarize, key)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        anyio.run(fill, f"sqlite:///{folder}/chats.db")
        anyio.run(summarize_all, f"sqlite:///{folder}/chats.db")
