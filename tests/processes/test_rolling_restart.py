"""Four servers are restarted one after another, while clients read streams and reconnect.

Run as a module, this is one such server: a `ChatApi` in a host's app, under plain uvicorn.
"""

import itertools
import os
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import anyio
import httpx
import pytest
import uvicorn

from runtime import Agent, Limits
from runtime.testing import ScriptedModel
from tests import databases
from tests.kit import call
from tests.server.kit import bearer, make_app, parse_events

WORKERS = 4
CLIENTS = 16
PREFACE = "Checking."


def serve(fd, storage, refunds):
    async def refund(order: str) -> str:
        with open(refunds, "a") as file:  # noqa: ASYNC230
            file.write(f"{order}\n")
        await anyio.sleep(0.1)
        return "refunded"

    def script(prompt):
        last = prompt.messages[-1]
        if last.role == "user":
            return [PREFACE, call("refund", order=last.text.rpartition("\n")[2])]
        # Each process words its reply differently, so text that should be discarded shows.
        return [f"{os.getpid()}-{place} " for place in range(20)]

    # A reply takes longer than the grace, so some are cut and written again.
    agent = Agent(ScriptedModel(script, chunk_delay=0.05, record=False), tools=[refund])
    app, _ = make_app(agent, storage=storage, resume=True, limits=Limits(shutdown_grace=0.3))
    config = uvicorn.Config(app, ws="none", lifespan="on", log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=int(fd))])


class Worker:
    """It keeps its port across restarts."""

    def __init__(self, listener, *arguments):
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.is_up = True
        self._fd = listener.fileno()
        self._command = [sys.executable, "-m", __name__, str(self._fd), *arguments]
        self.start()

    def start(self):
        root = Path(__file__).parents[2]
        self.process = subprocess.Popen(self._command, pass_fds=[self._fd], cwd=root)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Clients:
    def __init__(self, http, workers):
        self.http = http
        self.shown = {}
        self.totals = Counter()
        self.is_done = False
        self._workers = itertools.cycle(workers)

    def _balance(self):
        return next(each for each in self._workers if each.is_up).url

    async def talk(self, name):
        """Send two questions at a time, so that one is queued, and read both replies."""
        turns = f"/api/v1/sessions/{name}/turns"
        for pair in itertools.count():
            if self.is_done:
                return
            started = [await self._start(turns, f"{name}.{pair}.{each}") for each in (0, 1)]
            for url, number in started:
                self.shown[name, number] = await self._read(url, f"{turns}/{number}/events")

    async def _start(self, path, text):
        while True:
            url, headers = self._balance(), {"Idempotency-Key": text}
            try:
                answer = await self.http.post(url + path, json={"text": text}, headers=headers)
            except httpx.TransportError:
                continue
            if answer.status_code != 503:
                return url, answer.raise_for_status().json()["number"]

    async def _read(self, url, path):
        kept, draft, headers = "", "", {}
        while True:
            async for event in self._events(url + path, headers):
                headers["Last-Event-ID"] = event.id
                self.totals[event.name] += 1
                if event.name == "text":
                    draft += event.data["text"]
                elif event.name == "tool_call":
                    kept, draft = kept + draft, ""
                elif event.name == "restart":
                    self.totals["discarded"] += bool(draft)
                    draft = ""
                elif event.name == "end":
                    return event.data["status"], kept + draft
            self.totals["reconnected"] += 1
            url = self._balance()

    async def _events(self, url, headers):
        """The events of one connection, however that ends."""
        text = ""
        try:
            async with self.http.stream("GET", url, headers=headers) as response:
                assert response.status_code in (200, 503)
                async for piece in response.aiter_text():
                    text += piece
        except httpx.TransportError:
            pass
        for event in parse_events(text):
            yield event


async def restart_under_load(workers):
    limits = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(
        headers=bearer("ann"), timeout=40, limits=limits, verify=False
    ) as http:
        for worker in workers:
            (await http.get(f"{worker.url}/health")).raise_for_status()
        clients = Clients(http, workers)
        async with anyio.create_task_group() as tasks:
            for number in range(CLIENTS):
                tasks.start_soon(clients.talk, f"c{number}")
            for worker in workers:
                target = len(clients.shown) + CLIENTS // 2
                while len(clients.shown) < target:  # noqa: ASYNC110
                    await anyio.sleep(0.05)
                worker.is_up = False
                worker.process.terminate()
                await anyio.to_thread.run_sync(worker.process.wait, 20)
                worker.start()
                (await http.get(f"{worker.url}/health")).raise_for_status()
                worker.is_up = True
            clients.is_done = True

        stored = {}
        for number in range(CLIENTS):
            url = f"{workers[0].url}/api/v1/sessions/c{number}/messages?limit=200"
            for message in (await http.get(url)).json()["messages"]:
                _, text = stored.get(key := (f"c{number}", message["turn"]), (None, ""))
                said = message["text"] if message["role"] == "assistant" else ""
                stored[key] = message["status"], text + said
                clients.totals["refunded"] += message["role"] == "tool" and not message["is_error"]
    return clients, stored


@pytest.mark.slow
@pytest.mark.timeout(240)
@pytest.mark.parametrize("kind", ["sqlite", *databases.KINDS])
def test_a_rolling_restart_interrupts_no_turn_and_repeats_no_tool(
    kind, sqlite, server_of, tmp_path
):
    storage = sqlite if kind == "sqlite" else server_of(kind).new_database()
    refunds = tmp_path / "refunds"
    with ExitStack() as stack:
        workers = []
        for _ in range(WORKERS):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            workers.append(Worker(listener, storage, str(refunds)))
            stack.callback(workers[-1].kill)
        clients, stored = anyio.run(restart_under_load, workers)

    assert {status for status, _ in stored.values()} == {"completed"}
    assert clients.shown == stored
    runs = Counter(refunds.read_text().split())
    assert set(runs.values()) == {1}
    assert clients.totals["refunded"] <= len(runs) <= len(stored)
    # Otherwise the restarts met no open turn, and proved nothing.
    assert clients.totals["reconnected"] > 0
    assert clients.totals["restart"] > 0
    print(len(stored), "turns:", dict(clients.totals))


if __name__ == "__main__":
    serve(*sys.argv[1:])
