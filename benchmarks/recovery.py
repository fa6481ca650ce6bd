"""How soon accepted turns run again after `kill -9` or SIGTERM, with real processes."""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager

import anyio

from benchmarks import harness
from benchmarks.compare import contenders
from runtime import Agent, Resume, open_runtime
from runtime.testing import ScriptedModel, ToolCall

QUESTIONS = ("Cancel my order", "It is number 42", "Thanks")
MODEL_SECONDS = 0.2
PATIENCE = 120


def tell(event, value=None):
    """Report to the parent. `recovery_on_dbos.py` writes the same lines."""
    print(json.dumps([event, time.time() if value is None else value]), flush=True)


async def three_turns(args):
    """The first process stays inside the tool until SIGTERM. The second only opens a runtime."""
    terminated = anyio.Event()

    async def cancel_order() -> str:
        """Cancel the order."""
        tell("tool")
        if args.contender == "first":
            await terminated.wait()
        return "Cancelled"

    def script(prompt):
        tell("model")
        is_first = prompt.messages[-1].text == QUESTIONS[0]
        return ToolCall("c1", "cancel_order", "{}") if is_first else "Done"

    async def on_resume(key, turn):
        await turn.result()
        tell(f"answered {turn.number}")

    agent = Agent(ScriptedModel(script), tools=[cancel_order])
    with anyio.open_signal_receiver(signal.SIGTERM) as signals:
        tell("opening")
        async with open_runtime(agent, storage=args.url, resume=Resume(on_resume=on_resume)) as rt:
            if args.contender == "first":
                for question in QUESTIONS:
                    await rt.scope("acme", "u1").session("orders").start(question)
            tell("ready")
            await anext(signals)
            rt.begin_shutdown()
            terminated.set()


async def accept_many(args):
    agent = Agent(ScriptedModel(delay=3600, record=False))
    async with open_runtime(agent, storage=args.url, resume=True) as rt:
        async with anyio.create_task_group() as tasks:
            for number in range(args.turns):
                chat = rt.scope(f"t{number % args.tenants}", f"u{number}").session("chat")
                tasks.start_soon(chat.start, "Hello")
        tell("ready")
        await anyio.sleep_forever()


async def finish_many(args):
    ends, peak, delays = {}, 0, []

    async def on_resume(key, turn):
        nonlocal peak
        peak = max(peak, rt.statistics().registry.open_turns)
        await turn.result()
        ends[key] = time.monotonic() - began

    async def newcomer():
        sent = time.monotonic()
        await rt.scope("newcomer", "u").session(str(sent)).send("Hello")
        return (time.monotonic() - sent - MODEL_SECONDS) * 1000

    agent = Agent(ScriptedModel(delay=MODEL_SECONDS, record=False))
    began = time.monotonic()
    async with open_runtime(agent, storage=args.url, resume=Resume(on_resume=on_resume)) as rt:
        opened = time.monotonic() - began
        while len(ends) < args.turns:
            delays.append(await newcomer())
        idle = [await newcomer() for _ in range(5)]
    of_tenants = {key.tenant: end for key, end in ends.items()}
    figures = {
        "open_runtime returns, s": opened,
        "the first tenant is finished, s": min(of_tenants.values()),
        "all are finished, s": max(of_tenants.values()),
        "peak open turns": peak,
        "a newcomer's median delay, ms": statistics.median(delays),
        "a newcomer's longest delay, ms": max(delays),
        "a newcomer's median delay afterwards, ms": statistics.median(idle),
    }
    tell("figures", figures)


ROLES = {"first": three_turns, "second": three_turns, "flood": accept_many, "drain": finish_many}


class Worker:
    """A child process, and what it has told."""

    def __init__(self, process):
        self.process = process
        self.told = defaultdict(list)

    def wait_for(self, event):
        while not self.told[event]:
            if not (line := self.process.stdout.readline()):
                raise AssertionError(f"A worker ended, or took too long, before {event!r}.")
            name, value = json.loads(line)
            self.told[name].append(value)
        return self.told[event][0]


@contextmanager
def worker(command):
    environment = os.environ | contenders.QUIET
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        watchdog = threading.Timer(PATIENCE, process.kill)
        watchdog.start()
        try:
            yield Worker(process)
        finally:
            watchdog.cancel()
            process.kill()


def ours(role, url):
    options = [*sys.argv[1:], "--contender", role, "--url", url]
    return [sys.executable, "-m", "benchmarks.recovery", *options]


def dbos(role, url):
    python = contenders.environment("dbos", "DBOS", ["dbos"])
    return [python, "-m", "benchmarks.recovery_on_dbos", role, url, *QUESTIONS]


def recover(command, url, ending, peer_is_live):
    """End a process that is inside a tool, and time its successor."""
    with ExitStack() as stack:
        first = stack.enter_context(worker(command("first", url)))
        first.wait_for("ready")
        first.wait_for("tool")
        if peer_is_live:
            second = stack.enter_context(worker(command("second", url)))
            second.wait_for("ready")
            time.sleep(random.uniform(0.5, 2.5))  # So that the signal falls anywhere between polls.
        signalled = time.time()
        first.process.send_signal(ending)
        if not peer_is_live:
            first.process.wait()
            second = stack.enter_context(worker(command("second", url)))
        answers = [second.wait_for(f"answered {number}") for number in (1, 2, 3)]
    if answers != sorted(answers):
        raise AssertionError("The turns were answered out of order.")
    began = max(signalled, second.wait_for("opening"))
    running = min(second.told["tool"] + second.told["model"])
    return {
        "running again, s": running - began,
        "all three answered, s": answers[-1] - began,
        "running again, from the signal, s": running - signalled,
        "runs of the tool": 1 + len(second.told["tool"]),
    }


def restart_with_many(url):
    with worker(ours("flood", url)) as first:
        first.wait_for("ready")
    with worker(ours("drain", url)) as second:
        return second.wait_for("figures")


def report(title, results):
    print(f"{title}:")
    for name in results[0]:
        print(f"  {name}: {harness.spread([each[name] for each in results])}", flush=True)


def compare_kills(args):
    cases = {"a live peer": (ours, True), "a new process": (ours, False)}
    if args.dbos:
        cases["a new process of DBOS"] = dbos, False
    results = {name: [] for name in cases}
    with harness.databases_of("sqlite") as (new_database, _):
        for _ in range(args.runs):
            for name, (command, is_live) in cases.items():
                results[name].append(recover(command, new_database(), signal.SIGKILL, is_live))
    for name in cases:
        report(f"kill -9 on sqlite, and {name}", results[name])


def main():
    options = harness.parser(__doc__, runs=5)
    parts = ["kill", "sigterm", "many"]
    options.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options.add_argument("--dbos", action="store_true", help="install DBOS, and kill it too")
    options.add_argument("--turns", type=int, default=5000, help="that are open, for 'many'")
    options.add_argument("--tenants", type=int, default=5, help="that those belong to")
    args = options.parse_args()
    if min(args.runs, args.turns, args.tenants) < 1:
        options.error("--runs, --turns and --tenants must each be 1 or more.")
    if args.contender:
        backend, settings = harness.LOOPS[args.loop]
        anyio.run(ROLES[args.contender], args, backend=backend, backend_options=settings)
        return
    runs = range(args.runs)
    if "kill" in args.parts:
        compare_kills(args)
    for kind in harness.STORAGES if "sigterm" in args.parts else ():
        with harness.databases_of(kind) as (new_database, _):
            results = [recover(ours, new_database(), signal.SIGTERM, True) for _ in runs]
        report(f"SIGTERM on {kind}, and a live peer", results)
    if "many" in args.parts:
        with harness.databases_of("sqlite") as (new_database, _):
            results = [restart_with_many(new_database()) for _ in runs]
        report(f"kill -9 on sqlite with {args.turns} open turns, and a new process", results)


if __name__ == "__main__":
    main()
