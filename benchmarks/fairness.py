"""How long a quiet tenant waits behind another's flood, on real sockets."""

import time
from tempfile import TemporaryDirectory

import anyio

from benchmarks import harness

SLOTS, FLOOD, LENGTH = 20, 500, 0.2


async def on_runtime(args):
    from runtime import Agent, Limits, OpenAIChat, open_runtime

    async def ask(tenant, name):
        await rt.scope(tenant, "user").session(name).send("Hello")
        return time.perf_counter()

    async def quiet():
        for n in range(5):
            await anyio.sleep(0.37)  # Out of step with the flood's calls.
            asked = time.perf_counter()
            waits.append(await ask("quiet", str(n)) - asked - LENGTH)

    async def flood(n):
        ends.append(await ask("flood", str(n)))

    waits, ends = [], []
    agent = Agent(OpenAIChat("scripted", base_url=args.url, api_key="unused"))
    limits = Limits(max_concurrency=SLOTS)
    with TemporaryDirectory() as folder:
        async with open_runtime(agent, storage=f"sqlite:///{folder}/b.db", limits=limits) as rt:
            await ask("warm", "up")
            began = time.perf_counter()
            async with anyio.create_task_group() as tasks:
                for n in range(FLOOD):
                    tasks.start_soon(flood, n)
                tasks.start_soon(quiet)
    return {"wait_ms": max(waits) * 1000, "ratio": (max(ends) - began) / (FLOOD * LENGTH / SLOTS)}


def main():
    args = harness.parser(__doc__, runs=3).parse_args()
    if args.contender:
        return harness.contend(on_runtime, args, args.loop)
    with harness.model_server("--chunks", 1, "--delay", LENGTH) as url:
        runs = [harness.measure("benchmarks.fairness", "runtime", url) for _ in range(args.runs)]
    wait, ratio = (harness.spread([run[key] for run in runs]) for key in ("wait_ms", "ratio"))
    print(f"{args.loop}: median (least to most) of {args.runs} runs")
    print(f"longest delay of a quiet turn: {wait} ms")
    print(f"the flood's time over its ideal: {ratio}")
    return None


if __name__ == "__main__":
    main()
