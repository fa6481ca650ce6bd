"""A quiet tenant's turns, alone and then while another tenant presses on each resource in turn."""

import math
import os
import resource
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, contextmanager
from itertools import count

import anyio
from anyio.from_thread import start_blocking_portal

from benchmarks import harness
from benchmarks.floods import FLOODS, LIMITS, dialogue, script
from runtime import OpenAIChat, OverloadedError, SessionRuntimeError, open_runtime
from runtime.testing import ScriptedServer

MODEL_SECONDS = 0.2
MAX_RATIO = 3
TURNS_ALONE = 20
GAP = 0.07
GIVE_UP_AFTER = 20


async def quiet_turns(chats, question, failures):
    """Send on a fixed schedule, and time each turn from when it was due, so that stalls count."""
    times, began = [], anyio.current_time()

    async def send(chat, due):
        try:
            with anyio.fail_after(GIVE_UP_AFTER):
                await chat.send(question)
        except (SessionRuntimeError, TimeoutError) as error:
            failures.append(repr(error))
        times.append(anyio.current_time() - due)

    async with anyio.create_task_group() as tasks:
        for n, chat in enumerate(chats):
            await anyio.sleep_until(began + n * GAP)
            tasks.start_soon(send, chat, began + n * GAP)
    return sorted(times)[math.ceil(0.95 * len(times)) - 1]


async def press(flood, client, counts):
    for number in count():
        try:
            await flood.request(client, number)
        except OverloadedError:
            counts["refused"] += 1
            await anyio.sleep(0.1)
        except SessionRuntimeError:
            counts["failed"] += 1
            await anyio.sleep(0.1)
        else:
            counts["done"] += 1


async def on_runtime(args):
    url, scripted_url, plain_url = args.url.rsplit(" ", 2)
    kind, failures, counts = FLOODS[args.contender], [], Counter()
    agents = {
        tenant: kind.agent(OpenAIChat("scripted", base_url=server, api_key="unused"))
        for tenant, server in (
            ("quiet", scripted_url),
            ("noisy", scripted_url if kind.is_scripted else plain_url),
        )
    }
    async with (
        open_runtime(lambda key: agents[key.tenant], storage=url, limits=LIMITS) as rt,
        AsyncExitStack() as exits,
    ):
        flood = kind(rt, url, exits)
        await flood.prepare(agents["noisy"])
        # No session is in memory when its turn comes, so each turn reads, calls and commits.
        total = 1 + TURNS_ALONE + args.turns
        warm_up, *chats = (rt.scope("quiet", f"user{n}").session("chat") for n in range(total))
        for chat in (warm_up, *chats):
            await chat.append(dialogue(40))
        async with anyio.create_task_group() as tasks:
            for chat in (warm_up, *chats):
                tasks.start_soon(chat.wait_until_indexed)
        await warm_up.send(kind.question)

        alone = await quiet_turns(chats[:TURNS_ALONE], kind.question, failures)
        began, cpu_before = time.perf_counter(), time.process_time()
        async with anyio.create_task_group() as tasks:
            for client in range(kind.clients):
                tasks.start_soon(press, flood, client, counts)
            pressed = await quiet_turns(chats[TURNS_ALONE:], kind.question, failures)
            cores = (time.process_time() - cpu_before) / (time.perf_counter() - began)
            flooded, recall = counts.copy(), rt.statistics().recall
            # A turn that is quick because its recall gave up has not been served.
            if args.contender != "preview":
                failures += ["Recall gave up."] * (recall.late + recall.failed + recall.words_only)
            tasks.cancel_scope.cancel()
    return {
        "alone": alone,
        "pressed": pressed,
        "failures": failures,
        "flood": [flooded[name] for name in ("done", "refused", "failed")],
        "cores": cores,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


@contextmanager
def model_servers():
    """Give two URLs. A flood's calls have a server apart, so that only the runtime is shared."""
    scripted = ScriptedServer(script, delay=MODEL_SECONDS, record=False)
    with (
        harness.model_server("--chunks", 1, "--delay", MODEL_SECONDS) as plain_url,
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(scripted),
    ):
        yield scripted.base_url, plain_url


def report(name, run):
    """Print one run's row, and return whether it met the target."""
    ratio, failures = run["pressed"] / run["alone"], run["failures"]
    is_met = ratio <= MAX_RATIO and not failures
    print(
        f"| {name} | {run['alone'] * 1000:.0f} ms | {run['pressed'] * 1000:.0f} ms | {ratio:.2f} "
        f"| {len(failures)} | {', '.join(map(str, run['flood']))} | {run['peak_mib']:.0f} MiB "
        f"| {run['cores']:.2f} | {'met' if is_met else 'MISSED'} |",
        flush=True,
    )
    for failure, times in Counter(failures).items():
        print(f"{name}: {times} times {failure}", file=sys.stderr)
    return is_met


def main():
    parser = harness.parser(__doc__, runs=1)
    parser.add_argument("--storage", choices=harness.STORAGES, default="sqlite")
    parser.add_argument("--resources", nargs="+", choices=FLOODS, default=list(FLOODS))
    parser.add_argument("--turns", type=int, default=60, help="quiet turns under each flood")
    args = parser.parse_args()
    if args.turns < 1:
        parser.error("--turns must be at least 1.")
    if args.contender:
        return harness.contend(on_runtime, args, args.loop)
    print(f"{args.storage}, {args.loop}, load {os.getloadavg()[0]:.1f}: 95th percentiles")
    print(
        "| Resource | Alone | Pressed | Ratio | Failed "
        "| Flood: done, refused, failed | Peak memory | Cores | Target |\n" + "|---" * 9 + "|"
    )
    missed = set()
    with harness.databases_of(args.storage) as (new_database, _), model_servers() as servers:
        for name in args.resources:
            for _ in range(args.runs):
                urls = " ".join((new_database(), *servers))
                if not report(name, harness.measure("benchmarks.neighbours", name, urls)):
                    missed.add(name)
    return f"Missed: {', '.join(sorted(missed))}" if missed else None


if __name__ == "__main__":
    sys.exit(main())
