"""A bot whose refunds wait for a clerk, and whose replies outlive a restart.

Each step opens a runtime of its own on one SQLite file, as three runs of a program would. The model
is scripted, so this needs no key.
"""

from tempfile import TemporaryDirectory

import anyio

from runtime import Agent, Limits, Resume, Role, Tool, ToolContext, open_runtime
from runtime.testing import ScriptedModel, ToolCall


def refund(order: int, amount: int, ctx: ToolContext) -> str:
    """Pay money back for an order."""
    print(f"Paid {amount} to {ctx.key.user} for order {order}.")
    return "Refunded."


def script(prompt):
    if prompt.messages[-1].role is Role.TOOL:
        return "Your money is on its way."
    return ToolCall("c1", "refund", '{"order": 42, "amount": 250}')


AGENT = Agent(ScriptedModel(script, delay=0.2), tools=[Tool(refund, approval=True)])


async def accept_and_restart(storage):
    """The runtime closes before its model has answered, so it hands the turn over."""
    limits = Limits(shutdown_grace=0)
    async with open_runtime(AGENT, storage=storage, resume=Resume("bot"), limits=limits) as rt:
        await rt.scope("acme", "ann").session("support").start("Please refund order 42.")
        print("Accepted Ann's question. Restarting.")


async def carry_on(storage):
    """Nobody asks again. The runtime finds the turn, and tells us through `on_resume`."""
    told = anyio.Event()

    async def tell_the_clerk(key, turn):
        for call in await turn.pending():
            print(f"To the clerk: {key.user} wants {call.name} {call.arguments}")
        told.set()

    async with open_runtime(AGENT, storage=storage, resume=Resume("bot", on_resume=tell_the_clerk)):
        await told.wait()


async def approve_all(storage):
    """Hours later, the clerk goes through what waits."""
    async with open_runtime(AGENT, storage=storage, resume=Resume("bot")) as rt:
        async for waiting in rt.waiting_turns("acme"):
            key = waiting.key
            chat = rt.scope(key.tenant, key.user, key.source).session(key.conversation)
            turn = await chat.turn(waiting.number)
            for call in waiting.calls:
                await turn.approve(call.id)
            print(f"To {key.user}: {(await turn.result()).text}")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        for step in (accept_and_restart, carry_on, approve_all):
            anyio.run(step, f"sqlite:///{folder}/chats.db")
