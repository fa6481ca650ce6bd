"""Memory of a stream that is held open, in the process and its workers."""

import gc
from tempfile import TemporaryDirectory

import anyio
import psutil

from benchmarks import harness
from runtime import Agent, Limits, OpenAIChat, open_runtime

CHUNKS = 10


def resident_bytes():
    gc.collect()
    host = psutil.Process()
    return sum(each.memory_info().rss for each in [host, *host.children(recursive=True)])


async def hold_streams(args):
    arrived = anyio.Semaphore(0)

    async def hold(user):
        chat = rt.scope(tenant="bench", user=user).session("chat")
        async with chat.stream("Where is my order?") as turn:
            text = ""
            async for piece in turn.text():
                text += piece
                if text == " word" * CHUNKS:
                    arrived.release()

    agent = Agent(OpenAIChat("scripted", base_url=args.url, api_key="unused"))
    total = args.streams + 1
    limits = Limits(max_concurrency=total, max_sessions=total, max_pending=total, tenant_share=1)
    with TemporaryDirectory() as folder:
        async with (
            open_runtime(
                agent,
                storage=f"sqlite:///{folder}/bench.db",
                limits=limits,
                call_workers=args.call_workers,
            ) as rt,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(hold, "first")  # It pays for what is made only once.
            await arrived.acquire()
            before = resident_bytes()
            for user in range(args.streams):
                tasks.start_soon(hold, f"u{user}")
            for _ in range(args.streams):
                await arrived.acquire()
            growth = resident_bytes() - before
            if (running := rt.statistics().pool.running) != total:
                raise AssertionError(f"{running} streams are open, not {total}.")
            tasks.cancel_scope.cancel()
    return growth / args.streams / 1000


def main():
    options = harness.parser(__doc__, runs=3)
    options.add_argument("--streams", type=int, default=1000)
    options.add_argument("--call-workers", type=int, default=0)
    args = options.parse_args()
    if args.contender:
        harness.contend(hold_streams, args, args.loop)
        return
    with harness.model_server("--chunks", CHUNKS, "--stall") as url:
        runs = [
            harness.measure("benchmarks.open_streams", "runtime", url) for _ in range(args.runs)
        ]
    print(f"{args.loop}: median (least to most) of {args.runs} runs")
    print(f"{args.streams} open streams: {harness.spread(runs)} KB each")


if __name__ == "__main__":
    main()
