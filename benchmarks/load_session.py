"""The first turn of a session that is not in memory, by the length of its transcript."""

import time
from tempfile import TemporaryDirectory

from benchmarks import harness
from runtime import Agent, open_runtime
from runtime.testing import ScriptedModel

SIZES = (100, 100_000)
TEXT = "is about as long as a short message in a chat about an order that has not come."


async def compare(args):
    agent = Agent(ScriptedModel("Noted.", record=False))
    times = {size: [] for size in SIZES}
    with TemporaryDirectory() as folder:
        storage = f"sqlite:///{folder}/bench.db"
        async with open_runtime(agent, storage=storage) as rt:
            for size in SIZES:
                messages = [
                    {"role": "assistant" if n % 2 else "user", "content": f"Message {n} {TEXT}"}
                    for n in range(size)
                ]
                await rt.scope("bench", "u1").session(f"s{size}").append(messages)
        for _ in range(args.runs):
            for size in SIZES:
                async with open_runtime(agent, storage=storage) as rt:
                    scope = rt.scope("bench", "u1")
                    # Connecting and compiling statements are not the cost of a load.
                    await scope.session("warm").send("Hello")
                    start = time.perf_counter()
                    await scope.session(f"s{size}").send("Where is it?")
                    times[size].append((time.perf_counter() - start) * 1000)
    ratios = [long / short for short, long in zip(*times.values(), strict=True)]
    figures = {f"{size} messages, ms": harness.spread(each) for size, each in times.items()}
    return figures | {"ratio": harness.spread(ratios)}


if __name__ == "__main__":
    args = harness.parser(__doc__, runs=15).parse_args()
    harness.contend(compare, args, args.loop)
