"""Costs that must not grow: an idle session's memory, the disk, and a late turn's CPU."""

import gc
import random
import statistics
import sys
import time
import tracemalloc
from tempfile import TemporaryDirectory

import anyio

from benchmarks import harness
from runtime import Agent, OpenAIChat, open_runtime
from runtime.testing import ScriptedModel


def words(size):
    return "".join(random.choices("abcdefghij  ", k=size - 1)) + "."


def scripted(size):
    return Agent(ScriptedModel(lambda prompt: [words(size)], record=False))


async def converse(rt, user, turns, size):
    chat = rt.scope("bench", f"user-{user}").session("chat")
    for _ in range(turns):
        await chat.send(words(size))


async def idle_session(folder, sessions=300, size=100):
    """Bytes that Python holds for a session of ten turns, beyond the characters of its text."""
    async with open_runtime(scripted(size), storage=f"sqlite:///{folder}/idle.db") as rt:
        await converse(rt, "first", 10, size)
        gc.collect()
        tracemalloc.start()
        for batch in range(0, sessions, 30):
            async with anyio.create_task_group() as tasks:
                for user in range(batch, batch + 30):
                    tasks.start_soon(converse, rt, user, 10, size)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return held / sessions - 20 * size


async def disk(folder, size):
    """The file's growth over the text, after 200 turns of two messages of `size` characters."""
    path, sizes = anyio.Path(folder, f"disk-{size}.db"), []
    for turns in (0, 200):
        async with open_runtime(scripted(size), storage=f"sqlite:///{path}") as rt:
            await converse(rt, 0, turns, size)
        sizes.append((await path.stat()).st_size)  # Closing folded the log into the file.
    return (sizes[1] - sizes[0]) / (400 * size)


async def late_turn(folder, url):
    """CPU of turns 1,476 to 1,525 over that of turns 26 to 75, the two sessions taking turns."""
    agent = Agent(OpenAIChat("scripted", base_url=url))
    async with open_runtime(agent, storage=f"sqlite:///{folder}/late.db") as rt:
        spent = {"young": [], "old": []}
        await converse(rt, "young", 25, 100)
        await converse(rt, "old", 1475, 100)
        for _ in range(50):
            for user, times in spent.items():
                began = time.process_time()
                await converse(rt, user, 1, 100)
                times.append(time.process_time() - began)
    return statistics.median(spent["old"]) / statistics.median(spent["young"])


async def main(url):
    with TemporaryDirectory() as folder:
        print(
            f"An idle session of ten turns: {await idle_session(folder):.0f} bytes beyond its text"
        )
        for size in (100, 200):
            print(
                f"Disk, {size} characters a message: {await disk(folder, size):.2f} times the text"
            )
        print(f"CPU of turn 1,500 over turn 50: {await late_turn(folder, url):.2f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(__doc__)
    with harness.model_server("--chunks", 50, "--chunk-delay", 0) as url:
        anyio.run(main, url)
