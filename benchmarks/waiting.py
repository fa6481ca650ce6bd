"""What 100,000 waiting turns cost an idle process, over what 100 do."""

import argparse
import inspect
import json
import statistics
import subprocess
import sys
import time
from dataclasses import replace

import anyio
import psutil

from benchmarks import harness
from runtime import Agent, Tool, open_runtime
from runtime.storage.base import Storage
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.urls import open_storage
from runtime.testing import ScriptedModel, ToolCall

FEW = PAGE = 100
BATCH = 500
SETTLE = 2.5


def refund(order: int) -> str:
    """Pay money back."""
    return "Refunded."


def runtime(storage):
    def script(prompt):
        asked = prompt.messages[-1].role == "user"
        return ToolCall("c1", "refund", '{"order": 42}') if asked else "Done"

    agent = Agent(ScriptedModel(script), tools=[Tool(refund, approval=True)])
    return open_runtime(agent, storage=storage, resume=True)


async def writes_of_a_waiting_turn():
    recorded = []

    class Recording(MemoryStorage):
        async def commit(self, process, writes):
            recorded.extend(writes)
            return await super().commit(process, writes)

    async with runtime(Recording()) as rt:
        await (await rt.scope("acme", "u").session("chat").start("Refund order 42")).pending()
        return list(recorded)


async def fill(url, count):
    """Repeat a real turn's writes for each user. Then have a runtime finish the last of them."""
    template = await writes_of_a_waiting_turn()
    users = [f"u{number:07}" for number in range(count + 1)]
    async with open_storage(url) as storage:
        for first in range(0, len(users), BATCH):
            keys = [replace(template[0].key, user=user) for user in users[first : first + BATCH]]
            writes = [replace(write, key=key) for key in keys for write in template]
            for outcome in await storage.commit(template[0].claim.process, writes):
                if outcome.error:
                    raise outcome.error
    async with runtime(url) as rt:
        turn = await rt.scope("acme", users[-1]).session("chat").turn(1)
        await turn.approve((await turn.pending())[0].id)
        if (await turn.result()).text != "Done":
            raise AssertionError("The stored turns were not waiting.")


@Storage.register
class Counting:
    """Counts the calls to a storage, and the entries that they return."""

    def __init__(self, storage):
        self.calls = self.entries = 0
        self._storage = storage

    def __getattr__(self, name):
        found = getattr(self._storage, name)
        if not inspect.iscoroutinefunction(found):
            return found

        async def call(*args, **kwargs):
            result = await found(*args, **kwargs)
            self.calls += 1
            self.entries += len(result) if isinstance(result, list | set | dict) else 0
            return result

        return call


def server_cpu(pid):
    if not pid:
        return 0
    server = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:4]) for each in [server, *server.children()])


async def first_page(rt):
    began, waiting = time.perf_counter(), rt.waiting_turns("acme")
    for _ in range(PAGE):
        await anext(waiting)
    return (time.perf_counter() - began) * 1000


async def idle(args):
    def counters():
        return {
            "CPU, ms a second": time.process_time() * 1000,
            "server CPU, ms a second": server_cpu(args.server) * 1000,
            "storage calls a second": storage.calls,
            "entries read a second": storage.entries,
        }

    async with open_storage(args.url) as opened, runtime(storage := Counting(opened)) as rt:
        await anyio.sleep(SETTLE)
        before = counters()
        await anyio.sleep(args.seconds)
        figures = {name: (now - before[name]) / args.seconds for name, now in counters().items()}
        figures["resident, MB"] = psutil.Process().memory_info().rss / 1e6
        pages = [await first_page(rt) for _ in range(9)]
    return figures | {f"first {PAGE} of waiting_turns, ms": statistics.median(pages)}


def measure(url, server):
    options = ["--contender", "idle", "--url", url, "--server", str(server or 0)]
    command = [sys.executable, "-m", "benchmarks.waiting", *sys.argv[1:], *options]
    return json.loads(subprocess.check_output(command, timeout=300))


def compare(kind, args):
    # Two servers, so that the upkeep of the large database is not charged to the small one.
    with harness.databases_of(kind) as small, harness.databases_of(kind) as large:
        sites = [(new_database(), server) for new_database, server in (small, large)]
        for (url, _), count in zip(sites, (FEW, args.turns), strict=True):
            anyio.run(fill, url, count)
        rounds = [[measure(*site) for site in sites] for _ in range(args.runs)]
    print(f"{kind}, with {FEW} and with {args.turns} waiting turns:")
    for name in rounds[0][0]:
        few, many = ([each[side][name] for each in rounds] for side in (0, 1))
        line = f"  {name}: {harness.spread(few)} and {harness.spread(many)}"
        if all(few):
            line += f", ratio {harness.spread([b / a for a, b in zip(few, many, strict=True)])}"
        print(line, flush=True)


def main():
    options = harness.parser(__doc__, runs=3)
    options.add_argument("--storage", nargs="+", choices=harness.STORAGES, default=harness.STORAGES)
    options.add_argument("--turns", type=int, default=100_000, help="that wait")
    options.add_argument("--seconds", type=float, default=8, help="for which a process idles")
    options.add_argument("--server", type=int, help=argparse.SUPPRESS)
    args = options.parse_args()
    if args.runs < 1 or args.seconds <= 0 or args.turns < FEW:
        options.error(f"--runs and --seconds must be positive, and --turns at least {FEW}.")
    if args.contender:
        harness.contend(idle, args, args.loop)
        return
    for kind in args.storage:
        compare(kind, args)


if __name__ == "__main__":
    main()
