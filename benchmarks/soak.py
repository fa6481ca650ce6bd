"""Minutes of load with evictions, cancels and faults. Do memory, sockets and tasks level off?

    python -m benchmarks.soak --minutes 10

The runtime is on SQLite, with tools and summaries, and the model is in another process. Names of
sessions, users and tenants keep changing, so that whatever is kept for each would pile up.
"""

import argparse
import itertools
import logging
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from tempfile import TemporaryDirectory

import anyio
import psutil

from benchmarks.harness import LOOPS
from runtime import (
    Agent,
    Limits,
    ModelError,
    OpenAIChat,
    RollingSummary,
    ToolError,
    TurnCancelledError,
    open_runtime,
)
from runtime.testing import Cut, EndEarly, HttpError, ScriptedServer, Stall, ToolCall

CALLERS = 20
SESSIONS_EACH = 10
THINK = 0.7
WORDS = [" word"] * 20
# How far the last third of the run may be above the middle third.
SLACK = {"RSS, MB": 2.0, "Python blocks": 5000, "Descriptors": 8, "Tasks": 8, "Threads": 2}
# The run proves nothing unless each of these happened.
EXERCISED = ("completed", "cancelled", "left", "failed", "tools", "summaries", "evictions")


def script(prompt):
    if random.random() < 0.001:  # Rare, since each one slows the whole endpoint for a while.
        return HttpError(429, headers={"Retry-After": "0"})
    if random.random() < 0.08:
        breaks = [[" so", fault] for fault in (Cut(), EndEarly(), Stall())]
        return random.choice([HttpError(500), HttpError(503), *breaks])
    if prompt.tools and prompt.messages[-1].role == "user" and random.random() < 0.2:
        name = random.choice(prompt.tools).name
        return ToolCall(f"c{random.getrandbits(48)}", name, f'{{"key": {random.randrange(10)}}}')
    return WORDS


async def serve():
    async with ScriptedServer(script, chunk_delay=0.01, record=False) as server:
        print(server.base_url, flush=True)
        await anyio.sleep_forever()


def make_agent(url, counts):
    async def look_up(key: int) -> str:
        """Run on the loop."""
        await anyio.sleep(0.01)
        return compute(key)

    def compute(key: int) -> str:
        """Run on a thread."""
        counts["tools"] += 1
        if not key:
            raise ToolError("There is no such key.")
        return "found"

    model = OpenAIChat("scripted", base_url=url, api_key="", progress_timeout=1)
    memory = RollingSummary(max_messages=8, keep_messages=4, model=model)
    return Agent(model, tools=[look_up, compute], memory=memory)


async def take_turn(chat):
    text, luck = "Tell me more. " * 10, random.random()
    if luck < 0.05:
        with anyio.move_on_after(random.uniform(0, 0.1)):
            await chat.send(text)
        return "left"
    if luck < 0.15:
        turn = await chat.start(text)
        await anyio.sleep(random.uniform(0, 0.1))
        await turn.cancel()
        await turn.result()
    else:
        async with chat.stream(text) as turn:
            async for _ in turn.text():
                pass
    return "completed"


async def call(rt, names, counts):
    def new_chat():
        number = next(names)
        return rt.scope(f"tenant-{number // 20}", f"user-{number}").session(f"chat-{number}")

    chats = [new_chat() for _ in range(SESSIONS_EACH)]
    while True:
        await anyio.sleep(random.uniform(0, 2 * THINK))
        index = random.randrange(SESSIONS_EACH)
        try:
            counts[await take_turn(chats[index])] += 1
        except TurnCancelledError:
            counts["cancelled"] += 1
        except ModelError:
            counts["failed"] += 1
        counts["turns"] += 1
        if random.random() < 0.08:
            counts["summaries"] += await chats[index].summary() is not None
            await chats[index].delete()
            chats[index] = new_chat()


def sample(process):
    rss = process.memory_info().rss / 1e6
    tasks = len(anyio.get_running_tasks())
    return rss, sys.getallocatedblocks(), process.num_fds(), tasks, process.num_threads()


async def soak(url, minutes):
    """Print a row each minute. Return each second's sample, and what happened."""
    counts, names, samples, process = Counter(), itertools.count(), [], psutil.Process()
    print("| Minute | Turns | Evictions | CPU |", " | ".join(SLACK), "|")
    print("|---" * (4 + len(SLACK)) + "|", flush=True)
    with TemporaryDirectory() as folder:
        agent, storage = make_agent(url, counts), f"sqlite:///{folder}/soak.db"
        async with (
            open_runtime(agent, storage=storage, limits=Limits(max_sessions=50)) as rt,
            anyio.create_task_group() as tasks,
        ):
            for _ in range(CALLERS):
                tasks.start_soon(call, rt, names, counts)
            start, cpu = anyio.current_time(), time.process_time()
            for second in range(1, round(60 * minutes) + 1):
                await anyio.sleep_until(start + second)
                samples.append(sample(process))
                counts["evictions"] = rt.statistics().registry.evictions
                if second % 60 == 0:
                    used, cpu = time.process_time() - cpu, time.process_time()
                    rss, *others = medians(samples[-60:])
                    row = [second // 60, counts["turns"], counts["evictions"], f"{used / 60:.0%}"]
                    row += [f"{rss:.1f}", *map(round, others)]
                    print("|", " | ".join(map(str, row)), "|", flush=True)
            tasks.cancel_scope.cancel()
    return samples, counts


def medians(samples):
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def faults(samples, counts):
    """The first third of the run is left for caches to fill."""
    third = len(samples) // 3
    middle, last = medians(samples[-2 * third : -third]), medians(samples[-third:])
    for (name, slack), before, after in zip(SLACK.items(), middle, last, strict=True):
        if after - before > slack:
            yield f"{name} grew from {before:.1f} to {after:.1f}"
    yield from (f"the run had no {name}" for name in EXERCISED if not counts[name])


def main():
    options = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    options.add_argument("--minutes", type=float, default=10)
    options.add_argument("--loop", choices=LOOPS, default="asyncio")
    options.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = options.parse_args()
    if args.serve:
        return anyio.run(serve)
    if not args.minutes >= 0.05:
        options.error("--minutes must be 0.05 or more.")
    logging.getLogger("runtime").setLevel(logging.ERROR)  # The faults are meant.
    backend, loop = LOOPS[args.loop]
    command = [sys.executable, "-m", "benchmarks.soak", "--serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            samples, counts = anyio.run(
                soak, url, args.minutes, backend=backend, backend_options=loop
            )
        finally:
            server.terminate()
    print("\n" + ", ".join(f"{name} {counts[name]}" for name in EXERCISED))
    found = list(faults(samples, counts))
    print(f"FAILED: {'; '.join(found)}." if found else "OK: all level off.")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
