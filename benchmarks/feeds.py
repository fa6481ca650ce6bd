"""What idle feeds cost a process, and how soon one hears of another runtime's commit."""

import statistics
import time

import anyio

from benchmarks import harness
from benchmarks.waiting import Counting, server_cpu
from runtime import Agent, open_runtime
from runtime.storage.urls import open_storage
from runtime.testing import ScriptedModel

AGENT = Agent(ScriptedModel())
# On an SQL server, a new feed looks at storage a few times in its first half minute.
SETTLE = 35
SAMPLES = 20


async def hold(feed, task_status):
    async with feed:
        task_status.started()
        await anext(feed)


async def open_feeds(rt, tasks, count):
    """Half follow a session and half a scope, each of another user."""
    async with anyio.create_task_group() as opening:
        for number in range(count):
            me = rt.scope("acme", f"u{number}")
            feed = me.changes() if number % 2 else me.session("chat").events()
            opening.start_soon(tasks.start, hold, feed)


async def delay(rt, url):
    delays = []
    async with open_runtime(AGENT, storage=url) as other, rt.scope("a", "b").changes() as feed:
        for number in range(SAMPLES):
            await anyio.sleep(number * 0.1 / SAMPLES)  # So that commits fall all over a poll.
            await other.scope("a", "b").session("c").append([{"role": "user", "content": "Hi"}])
            began = time.perf_counter()
            await anext(feed)
            delays.append((time.perf_counter() - began) * 1000)
    return statistics.median(delays)


async def measure(url, server, count, seconds):
    async with (
        open_storage(url) as opened,
        open_runtime(AGENT, storage=(storage := Counting(opened))) as rt,
        anyio.create_task_group() as tasks,
    ):
        await open_feeds(rt, tasks, count)
        await anyio.sleep(SETTLE if count and opened.commits_overlap else 1)
        before = time.process_time(), server_cpu(server), storage.calls
        await anyio.sleep(seconds)
        after = time.process_time(), server_cpu(server), storage.calls
        own, theirs, calls = ((b - a) / seconds for a, b in zip(before, after, strict=True))
        heard = await delay(rt, url)
        tasks.cancel_scope.cancel()
    return (
        f"{own:.1%} of a core, {theirs:.1%} in the server, {calls:.1f} storage calls a second, "
        f"a change heard after {heard:.0f} ms"
    )


def main():
    options = harness.parser(__doc__, runs=1)
    options.add_argument("--storage", nargs="+", choices=harness.STORAGES, default=harness.STORAGES)
    options.add_argument("--feeds", nargs="+", type=int, default=[0, 50, 5000])
    options.add_argument("--seconds", type=float, default=10, help="for which a process idles")
    args = options.parse_args()
    if args.runs < 1 or args.seconds <= 0 or min(args.feeds) < 0:
        options.error("--runs and --seconds must be positive, and --feeds 0 or more.")
    backend, settings = harness.LOOPS[args.loop]
    for kind in args.storage:
        with harness.databases_of(kind) as (new_database, server):
            for count in args.feeds * args.runs:
                given = new_database(), server, count, args.seconds
                line = anyio.run(measure, *given, backend=backend, backend_options=settings)
                print(f"{kind}, {count} idle feeds: {line}", flush=True)


if __name__ == "__main__":
    main()
