"""One process that works for the tenant "calm" and floods for "flood", while its commits fail."""

import os
import sys
from contextlib import suppress
from itertools import count

import anyio

from runtime import (
    Agent,
    Limits,
    OpenAIChat,
    Quota,
    QuotaExceededError,
    RollingSummary,
    StorageError,
    TenantLimit,
    open_runtime,
)
from runtime.metering.meter import AddCounts
from runtime.storage.urls import open_storage

QUOTA, IN_FLIGHT, TURNS = 4000, 2, 4


def find() -> str:
    """Find it."""
    return "found"


def make_commits_uncertain(storage):
    """Of those that carry counts, some fail before they land, and some after."""
    commit, numbers = storage.try_commit, count()

    async def try_commit(process, writes):
        fate = next(numbers) % 9 if isinstance(writes[-1], AddCounts) else None
        if fate == 5:
            raise StorageError("The commit failed.")
        outcomes = await commit(process, writes)
        if fate == 1:
            raise StorageError("The answer was lost.")
        return outcomes

    storage.try_commit = try_commit


async def insist(action, *arguments, **options):
    while True:
        with suppress(StorageError):
            return await action(*arguments, **options)


async def converse(chat, deletes):
    for number in range(TURNS):
        question = f"calm {os.getpid()} {chat.key.user} {number}"
        await insist(chat.send, question, request_id=question)
    await insist(chat.summarize)  # One that closing cut short would be an estimate.
    if deletes:
        await insist(chat.delete)


async def flood(me):
    with suppress(QuotaExceededError):
        for number in count():
            await insist(me.session(f"{os.getpid()}.{number}").send, "flood " * 90)


async def main(url, base_url):
    model, writer = (OpenAIChat(name, base_url=base_url, api_key="k") for name in ("chat", "sum"))
    memory = RollingSummary(model=writer, max_messages=4, keep_messages=2)
    capped = TenantLimit(quota=Quota(tokens=QUOTA, per="month"), max_in_flight=IN_FLIGHT)
    limits = Limits(tenants={"flood": capped}, max_silence=120)
    agent = Agent(model, tools=[find], memory=memory)
    async with open_storage(url) as storage:
        make_commits_uncertain(storage)
        async with open_runtime(agent, storage=storage, limits=limits) as rt:
            print("ready", flush=True)
            await anyio.to_thread.run_sync(sys.stdin.readline)
            async with anyio.create_task_group() as tasks:
                for number in range(2):
                    chat = rt.scope("calm", f"u{number}").session(str(os.getpid()))
                    tasks.start_soon(converse, chat, number == 0)
                for number in range(10):
                    tasks.start_soon(flood, rt.scope("flood", f"u{number}"))


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:3], backend=sys.argv[3])
