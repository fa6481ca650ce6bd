"""One run of one contender, in a fresh process. It prints its measurement as JSON."""

import json
import sys
import time
from importlib import import_module, metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import anyio

from benchmarks import harness
from benchmarks.compare import work
from benchmarks.compare.contenders import CONTENDERS


async def timed(args, ask, sends_history):
    async def converse(session, turns):
        for turn in range(turns):
            text = await ask(str(session), work.question(session, turn))
            expected = "".join(work.reply(turn if sends_history else 0, args.chunks))
            if text != expected:
                raise AssertionError(f"Session {session} expected {expected!r}, not {text!r}.")

    await converse(-1, 2)  # Lazy imports are not the cost of a turn. Some wait for a history.
    cpu, wall = time.process_time(), time.perf_counter()
    async with anyio.create_task_group() as tasks:
        for session in range(args.sessions):
            tasks.start_soon(converse, session, args.turns)
    return {
        "cpu_ms": (time.process_time() - cpu) * 1000 / (args.sessions * args.turns),
        "wall_s": time.perf_counter() - wall,
    }


async def measure(args):
    contender = CONTENDERS[args.contender]
    # First, so that `fast` without its extra fails here and is not measured as the plain transport.
    names = [package.partition("[")[0] for package in contender.packages]
    versions = {name: metadata.version(name) for name in names}
    client = import_module(f"benchmarks.compare.clients.{contender.client}")
    with TemporaryDirectory() as folder:
        async with client.connect(args, Path(folder, "bench.db")) as ask:
            result = await timed(args, ask, sends_history=contender.storage is not None)
    return result | {"versions": versions}


if __name__ == "__main__":
    settings = SimpleNamespace(**json.loads(sys.argv[1]))
    harness.contend(measure, settings, CONTENDERS[settings.contender].loop or settings.loop)
