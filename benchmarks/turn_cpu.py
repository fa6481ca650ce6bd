"""CPU of a streamed, durable turn, beside a bare aiohttp loop."""

import json
import time
from tempfile import TemporaryDirectory

import anyio

from benchmarks import harness

QUESTION = "Where is my order?"


async def timed(args, ask):
    """Time every session's turns. `ask(session)` returns the text of one reply."""

    async def converse(session, turns):
        for _ in range(turns):
            if await ask(session) != " word" * args.chunks:
                raise AssertionError("A reply was not whole.")

    await converse(-1, 1)  # Lazy imports are not the cost of a turn.
    cpu, wall = time.process_time(), time.perf_counter()
    async with anyio.create_task_group() as tasks:
        for session in range(args.sessions):
            tasks.start_soon(converse, session, args.turns)
    return {
        "cpu_ms": (time.process_time() - cpu) * 1000 / (args.sessions * args.turns),
        "wall_s": time.perf_counter() - wall,
    }


async def on_runtime(args):
    from runtime import Agent, OpenAIChat, open_runtime

    async def ask(session):
        chat = rt.scope(tenant="bench", user=f"u{session}").session("chat")
        async with chat.stream(QUESTION) as turn:
            return "".join([piece async for piece in turn.text()])

    agent = Agent(OpenAIChat("scripted", base_url=args.url, api_key="unused"))
    with TemporaryDirectory() as folder:
        async with open_runtime(agent, storage=f"sqlite:///{folder}/bench.db") as rt:
            return await timed(args, ask)


async def on_aiohttp(args):
    import aiohttp

    async def ask(_):
        messages = [{"role": "user", "content": QUESTION}]
        body = {"model": "scripted", "stream": True, "messages": messages}
        pieces = []
        async with client.post(f"{args.url}/chat/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    for choice in json.loads(line[6:])["choices"]:
                        pieces.append(choice["delta"].get("content", ""))
        return "".join(pieces)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
        return await timed(args, ask)


def main():
    options = harness.parser(__doc__, runs=5)
    options.add_argument("--sessions", type=int, default=100)
    options.add_argument("--turns", type=int, default=5)
    options.add_argument("--chunks", type=int, default=50)
    options.add_argument("--chunk-delay", type=float, default=0.002)
    args = options.parse_args()
    if args.contender == "runtime":
        return harness.contend(on_runtime, args, args.loop)
    if args.contender == "aiohttp":  # It cannot run on trio.
        return harness.contend(on_aiohttp, args, args.loop.replace("trio", "asyncio"))

    results = {"runtime": [], "aiohttp": []}
    with harness.model_server("--chunks", args.chunks, "--chunk-delay", args.chunk_delay) as url:
        for _ in range(args.runs):
            for name, runs in results.items():
                runs.append(harness.measure("benchmarks.turn_cpu", name, url))
    print(f"{args.loop}: median (least to most) of {args.runs} runs")
    for name, runs in results.items():
        cpu, wall = (harness.spread([run[key] for run in runs]) for key in ("cpu_ms", "wall_s"))
        print(f"{name}: CPU a turn {cpu} ms, whole run {wall} s")
    pairs = zip(*results.values(), strict=True)
    print(f"ratio: {harness.spread([ours['cpu_ms'] / bare['cpu_ms'] for ours, bare in pairs])}")
    return None


if __name__ == "__main__":
    main()
