"""CPU of a turn with 3,000 streams open at once, over that with 300."""

import time
from tempfile import TemporaryDirectory

import anyio

from benchmarks import harness
from runtime import Agent, Limits, OpenAIChat, open_runtime

CHUNKS = 50


async def run(args):
    streams = int(args.contender)

    async def take_turn(user):
        async with rt.scope("bench", user).session("chat").stream("Where is my order?") as turn:
            if "".join([piece async for piece in turn.text()]) != " word" * CHUNKS:
                raise AssertionError("A reply was not whole.")
        if not peaks:
            peaks.append(rt.statistics().pool.running)

    agent = Agent(OpenAIChat("scripted", base_url=args.url, connect_timeout=60))
    limits = Limits(
        max_concurrency=streams, max_sessions=streams, max_pending=streams, tenant_share=1
    )
    with TemporaryDirectory() as folder:
        async with open_runtime(agent, storage=f"sqlite:///{folder}/b.db", limits=limits) as rt:
            peaks = []
            await take_turn("first")
            peaks.clear()
            began = time.process_time()
            async with anyio.create_task_group() as tasks:
                for user in range(streams):
                    tasks.start_soon(take_turn, f"u{user}")
            return {"ms": (time.process_time() - began) * 1000 / streams, "open": peaks[0] + 1}


def main():
    options = harness.parser(__doc__, runs=3)
    options.add_argument("--streams", type=int, default=3000, help="to compare with 300")
    # Long enough for the last stream to open before the first ends.
    options.add_argument("--chunk-delay", type=float, default=0.2)
    args = options.parse_args()
    if args.contender:
        harness.contend(run, args, args.loop)
        return
    results = [("300", []), (str(args.streams), [])]
    with harness.model_server("--chunks", CHUNKS, "--chunk-delay", args.chunk_delay) as url:
        for _ in range(args.runs):
            for streams, runs in results:
                runs.append(harness.measure("benchmarks.many_streams", streams, url))
    for streams, runs in results:
        least = min(each["open"] for each in runs)
        cpu = harness.spread([each["ms"] for each in runs])
        print(f"{streams} streams ({least} open when the first ended): {cpu} ms a turn")
    pairs = zip(*(runs for _, runs in results), strict=True)
    print(f"ratio: {harness.spread([many['ms'] / few['ms'] for few, many in pairs])}")


if __name__ == "__main__":
    main()
