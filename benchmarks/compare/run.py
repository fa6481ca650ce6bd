"""One run of one contender, in a fresh process. It prints its measurement as JSON."""

import gc
import json
import sys
import time
from bisect import bisect_left
from importlib import import_module, metadata
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import anyio
import psutil

from benchmarks import harness
from benchmarks.compare import work
from benchmarks.compare.contenders import CONTENDERS


def clocks():
    """Give the CPU of this thread, that of this process and its workers, and the time."""
    workers = [child.cpu_times() for child in psutil.Process().children(recursive=True)]
    in_workers = sum(times.user + times.system for times in workers)
    return time.thread_time(), time.process_time() + in_workers, time.monotonic()


def arrivals(expected, pieces, times):
    """Give the time at which each chunk had arrived, though a client may join or split them."""
    if "".join(pieces) != "".join(expected):
        raise AssertionError(f"Expected {''.join(expected)!r}, not {''.join(pieces)!r}.")
    ends = list(accumulate(map(len, pieces)))
    return [times[bisect_left(ends, end)] for end in accumulate(map(len, expected))]


async def timed(args, ask):
    shown = {}

    async def take_turn(session, turn):
        pieces, times = shown[session, turn] = [], []

        def show(piece):
            pieces.append(piece)
            times.append(time.monotonic())

        await ask(str(session), work.question(session, turn), show)

    async def converse(session, turns, delay):
        await anyio.sleep(delay)
        for turn in turns:
            await take_turn(session, turn)

    async def converse_all(turns, spread):
        async with anyio.create_task_group() as tasks:
            for session in range(args.sessions):
                tasks.start_soon(converse, session, turns, spread * session / args.sessions)

    # The earlier turns also pay for lazy imports and handshakes, which are not the cost of a turn.
    await converse_all(range(args.earlier_turns), 0)
    shown.clear()
    gc.collect()  # The imports make a full collection due, which would fall in some rows only.
    before = clocks()
    turns = range(args.earlier_turns, args.earlier_turns + args.turns)
    await converse_all(turns, args.chunks * args.chunk_delay)
    on_loop, in_all, wall = (end - start for start, end in zip(before, clocks(), strict=True))
    return {
        "loop_ms": on_loop * 1000 / len(shown),
        "cpu_ms": in_all * 1000 / len(shown),
        "wall_s": wall,
        "arrived": {
            f"{session} {turn}": arrivals(work.reply(session, turn, args.chunks), *seen)
            for (session, turn), seen in shown.items()
        },
    }


async def measure(args):
    contender = CONTENDERS[args.contender]
    # First, so that `fast` without its extra fails here and is not measured as the plain transport.
    names = [package.partition("[")[0] for package in contender.packages]
    versions = {name: metadata.version(name) for name in names}
    client = import_module(f"benchmarks.compare.clients.{contender.client}")
    with TemporaryDirectory() as folder:
        async with client.connect(args, Path(folder, "bench.db")) as ask:
            return await timed(args, ask) | {"versions": versions}


if __name__ == "__main__":
    settings = SimpleNamespace(**json.loads(sys.argv[1]))
    harness.contend(measure, settings, CONTENDERS[settings.contender].loop or settings.loop)
