"""What counting adds to a turn's CPU. Usage: python -m benchmarks.metering [STORAGE_URL ...]

Rounds with and without counting alternate in one process, and each includes settling its counts.
Every turn of a round has a user of its own, so that no two counts can be added up in memory.
"""

import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from unittest.mock import patch

import anyio

from runtime import Agent, Runtime, open_runtime
from runtime.metering.meter import Meter
from runtime.testing import ScriptedModel

ROUNDS, TURNS = 15, 100
REPLY = "word " * 50


async def cpu_of_a_turn(rt: Runtime, name: str, at_once: int) -> float:
    async def talk(first: int) -> None:
        for number in range(first, TURNS, at_once):
            await rt.scope("bench", f"u{number}").session(name).send("Where is my order?")

    began = time.process_time()
    async with anyio.create_task_group() as tasks:
        for first in range(at_once):
            tasks.start_soon(talk, first)
    await rt.charges("bench")
    return (time.process_time() - began) / TURNS * 1000


async def main(urls: list[str]) -> None:
    for url in urls:
        async with open_runtime(Agent(ScriptedModel(REPLY, record=False)), storage=url) as rt:
            await cpu_of_a_turn(rt, "warm", TURNS)
            for at_once in (1, TURNS):
                costs: dict[bool, list[float]] = {True: [], False: []}
                for number in range(ROUNDS):
                    for counts in (True, False) if number % 2 else (False, True):
                        off = patch.object(Meter, "count", lambda *_: None)
                        with nullcontext() if counts else off:
                            name = f"{at_once}.{number}.{counts}"
                            costs[counts].append(await cpu_of_a_turn(rt, name, at_once))
                base = statistics.median(costs[False])
                added = statistics.median(map(float.__sub__, costs[True], costs[False]))
                print(
                    f"{url.partition(':')[0]}, {at_once} at once: {base:.2f} ms a turn, "
                    f"and counting adds {added:.3f} ms ({added / base:.1%})"
                )
            await rt.erase_tenant("bench")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(main, sys.argv[1:] or ["memory://", f"sqlite:///{folder}/chats.db"])
