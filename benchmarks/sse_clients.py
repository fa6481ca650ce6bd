"""Pace and memory of many SSE clients, some of which never read. Needs Linux, for /proc."""

import argparse
import asyncio
import re
import resource
import socket
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import uvicorn
from fastapi import FastAPI, Request

from benchmarks import harness
from runtime import Agent, Limits
from runtime.server import ChatApi, Identity
from runtime.testing import ScriptedModel

# Small socket buffers, or the kernel would take a whole reply and the server would see no stall.
BUFFER = 4096


def serve(args):
    def script(prompt):
        size = args.stalled_bytes if prompt.messages[-1].text == "stall" else 4
        return ["x" * size] * args.chunks

    async def who(request: Request):
        return Identity("bench", request.headers["X-User"])

    total = args.clients + 1
    chat = ChatApi(
        Agent(ScriptedModel(script, chunk_delay=args.chunk_delay, record=False)),
        identity=who,
        storage=f"sqlite:///{args.serve}/bench.db",
        limits=Limits(max_concurrency=total, max_pending=total, tenant_share=1, shutdown_grace=0),
    )
    app = FastAPI(lifespan=chat.lifespan)
    app.include_router(chat.router)

    @app.get("/running")
    async def running():
        return chat.runtime.statistics().pool.running

    listener = socket.create_server(("127.0.0.1", 0), backlog=total)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
    asyncio.run(uvicorn.Server(config).serve([listener]))


async def request(port, line, user, body=""):
    loop, peer = asyncio.get_running_loop(), socket.socket()
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER)
    peer.setblocking(False)
    await loop.sock_connect(peer, ("127.0.0.1", port))
    head = f"{line} HTTP/1.1\r\nHost: bench\r\nConnection: close\r\nX-User: {user}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    await loop.sock_sendall(peer, (head + body).encode())
    return peer


async def read(peer):
    """Return the whole response, and the time of each read."""
    text, times = b"", []
    with peer:
        while data := await asyncio.get_running_loop().sock_recv(peer, 65536):
            text += data
            times.append(time.monotonic())
    return text, times


async def follow(port, user, question):
    turns = "/api/v1/sessions/chat/turns"
    await read(await request(port, f"POST {turns}", user, f'{{"text": "{question}"}}'))
    return await request(port, f"GET {turns}/1/events", user)


def megabytes(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


async def load(args, port, pid, stalled):
    held, paces, gaps = [], [], []

    async def client(number):
        await asyncio.sleep(args.ramp * number / args.clients)
        if stalled and number % 10 == 0:
            held.append(await follow(port, number, "stall"))
            return
        began = time.monotonic()
        text, times = await read(await follow(port, number, "go"))
        pieces = re.findall(rb'data: {"text":"(x+)"', text)  # One, if the turn had already ended.
        if sum(map(len, pieces)) != 4 * args.chunks or b'"completed"' not in text:
            raise AssertionError(f"Client {number} got no whole reply: {text[-300:]!r}")
        paces.append((times[-1] - began) / ((args.chunks - 1) * args.chunk_delay))
        gaps.extend(after - before for before, after in pairwise(times))

    async def running():
        text, _ = await read(await request(port, "GET /running", "probe"))
        return int(text.rpartition(b"\n")[2])

    await running()
    before = megabytes(pid, "VmRSS")
    async with asyncio.TaskGroup() as tasks:
        for number in range(args.clients):
            tasks.create_task(client(number))
        await asyncio.sleep(args.ramp + args.chunks * args.chunk_delay / 4)
        at_once = await running()
    await asyncio.sleep(1)
    figures = {
        "turns at once": at_once,
        "a reader's time over the model's, median": statistics.median(paces),
        "the same, worst": max(paces),
        "gap between chunks, 99th percentile, s": statistics.quantiles(gaps, n=100)[-1],
        "peak growth of the server, MB": megabytes(pid, "VmHWM") - before,
        "slots held at the end": await running(),
    }
    for peer in held:
        peer.close()
    return figures


def measure(args, stalled):
    command = [sys.executable, "-m", "benchmarks.sse_clients", *sys.argv[1:], "--serve"]
    with (
        TemporaryDirectory() as folder,
        subprocess.Popen([*command, folder], stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            port = int(server.stdout.readline())
            return asyncio.run(load(args, port, server.pid, stalled))
        finally:
            server.terminate()


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--runs", type=int, default=3)
    options.add_argument("--clients", type=int, default=1000)
    options.add_argument("--chunks", type=int, default=16)
    options.add_argument("--chunk-delay", type=float, default=1)
    options.add_argument("--stalled-bytes", type=int, default=16_000, help="in each of its chunks")
    options.add_argument("--ramp", type=float, default=8, help="seconds over which clients come")
    options.add_argument("--stalled", choices=["none", "tenth"], action="append")
    options.add_argument("--serve", help=argparse.SUPPRESS)
    args = options.parse_args()
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536) if hard > 0 else 65536, hard))
    if args.serve:
        serve(args)
        return
    for stalled in args.stalled or ["none", "tenth"]:
        runs = [measure(args, stalled == "tenth") for _ in range(args.runs)]
        print(f"{args.clients} clients, stalled: {stalled}. Median (least to most) of {args.runs}")
        for name in runs[0]:
            print(f"  {name}: {harness.spread([run[name] for run in runs])}", flush=True)


if __name__ == "__main__":
    main()
