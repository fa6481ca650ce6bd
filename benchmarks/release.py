"""CPU of a turn in this tree, over that in an earlier commit. It needs the git history."""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio

import runtime
from benchmarks import harness
from runtime import Agent, OpenAIChat, open_runtime
from runtime.testing import ScriptedServer, ToolCall
from tests.released import release

# Each kind of turn, with its question and the messages that it stores.
KINDS = {"plain": ("Say something.", 2), "with a tool round": ("Where is order 42?", 4)}


async def find_order(number: int) -> str:
    """Find an order."""
    return "Shipped"


async def run(args):
    """Runs on either library, so it uses only released names."""
    question, stored = KINDS[args.contender]

    async def converse(user, turns):
        chat = rt.scope("bench", user).session("chat")
        for _ in range(turns):
            async with chat.stream(question) as turn:
                if "".join([piece async for piece in turn.text()]) != " word" * args.chunks:
                    raise AssertionError("A reply was not whole.")

    async def converse_at_once(name, turns):
        async with anyio.create_task_group() as tasks:
            for number in range(args.sessions):
                tasks.start_soon(converse, f"{name}{number}", turns)

    tools = [] if args.contender == "plain" else [find_order]
    agent = Agent(OpenAIChat("scripted", base_url=args.url), tools=tools)
    with TemporaryDirectory() as folder:
        async with open_runtime(agent, storage=f"sqlite:///{folder}/b.db") as rt:
            await converse_at_once("warm", 1)  # Imports and connections are not a turn's cost.
            began = time.process_time()
            await converse_at_once("u", args.turns)
            spent = time.process_time() - began
            if len(await rt.scope("bench", "u0").session("chat").history()) != stored * args.turns:
                raise AssertionError("The turns were not stored whole.")
    return {"ms": spent * 1000 / (args.sessions * args.turns), "library": runtime.__file__}


def measure(library, kind, url):
    options = [*sys.argv[1:], "--contender", kind, "--url", url]
    command = release.python(library, "benchmarks.release", *options)
    result = json.loads(subprocess.check_output(timeout=300, **command))
    if not Path(result["library"]).parents[1].samefile(library):
        raise AssertionError(f"{result['library']} was measured in place of {library}.")
    return result["ms"]


async def compare(args, earlier):
    def script(prompt):
        if prompt.tools and prompt.messages[-1].role == "user":
            return ToolCall("c1", "find_order", '{"number": 42}')
        return [" word"] * args.chunks

    libraries = [earlier, release.ROOT]
    results = {kind: {library: [] for library in libraries} for kind in KINDS}
    # The server is in this process, since the harness's own calls no tools.
    async with ScriptedServer(script, record=False) as server:
        for _ in range(args.runs):
            for kind in KINDS:
                for library in libraries:
                    ms = await anyio.to_thread.run_sync(measure, library, kind, server.base_url)
                    results[kind][library].append(ms)
            libraries.reverse()  # So that neither always goes first.
    for kind, runs in results.items():
        before, now = runs[earlier], runs[release.ROOT]
        ratios = [new / old for old, new in zip(before, now, strict=True)]
        print(f"{kind}:")
        print(f"  {args.commit}: {harness.spread(before)} ms a turn")
        print(f"  this tree: {harness.spread(now)} ms a turn")
        print(f"  ratio: {harness.spread(ratios)}")


def main():
    options = harness.parser(__doc__, runs=6)
    options.add_argument("--commit", default=release.COMMIT, help="default: the first release")
    options.add_argument("--sessions", type=int, default=100, help="that take turns at once")
    options.add_argument("--turns", type=int, default=10, help="in each session")
    options.add_argument("--chunks", type=int, default=50, help="in each reply")
    args = options.parse_args()
    if min(args.runs, args.sessions, args.turns, args.chunks) < 1:
        options.error("--runs, --sessions, --turns and --chunks must each be 1 or more.")
    if args.contender:
        harness.contend(run, args, args.loop)
        return
    with TemporaryDirectory() as folder:
        try:
            earlier = release.extract(folder, args.commit)
        except release.MissingHistoryError as error:
            options.error(str(error))
        anyio.run(compare, args, earlier)


if __name__ == "__main__":
    main()
