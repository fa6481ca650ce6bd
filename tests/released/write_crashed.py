"""Wrote `v1/crashed/`: what a released process leaves behind when it dies in the middle of work.

    python -m tests.released.release tests.released.write_crashed FOLDER

It runs only on the released library, and reaches into that one's internals for the leases.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio

from runtime import Limits, ModelError, TextEvent, ToolCallEvent, open_runtime
from tests import databases
from tests.kit import session
from tests.released import dumps, shop

# Heartbeats and ticks are put here, so that they are in the past on every reader's clock.
LONG_AGO = 1_600_000_000


async def _start(chat, question, until, **options):
    async for event in await chat.start(question, **options):
        if until(event):
            return


def _is_held(event):
    return isinstance(event, TextEvent) and event.text == "One"


async def _live_and_die(url):
    model = shop.Model()
    async with open_runtime(shop.agent(model), storage=url, limits=Limits(shutdown_grace=0)) as rt:
        await _start(session(rt, "interrupted"), "Hold on", _is_held, request_id="r1")

    async with open_runtime(shop.agent(model), storage=url) as rt:
        await session(rt, "tools").send("Order 42", request_id="r1", metadata={"from": "app"})
        await session(rt, "tools").rename("订单 😀")

        with suppress(ModelError):
            await session(rt, "retried").send("Fail timeout", request_id="r1")
        await session(rt, "retried").send("Fail timeout", request_id="r1")

        for kind in shop.ERROR_KINDS:
            with suppress(ModelError):
                await session(rt, "failed").send(f"Fail {kind}", agent=shop.agent(shop.Model()))

        recalling = shop.recalling_agent(model, shop.Embeddings())
        for text in ("My cat is Tom", "It rains", "It snows", "It hails", "It clears"):
            await session(rt, "embedded").send(text, agent=recalling)
        await session(rt, "embedded").wait_until_indexed(agent=recalling)

        await _start(session(rt, "open"), "Hold on", _is_held)
        await session(rt, "open").start("Next", request_id="r2")
        await _start(session(rt, "in a tool"), "Stick", lambda e: isinstance(e, ToolCallEvent))

        storage, process = rt._registry.storage, rt._registry.process
        for name in ("schedule:free", "schedule:held"):
            await storage.take_lease(name, process, LONG_AGO)
        await storage.release_lease("schedule:free", process)
        os._exit(0)


def _age_heartbeats(url):
    if dumps.kind_of(url) == "redis":
        (processes,) = dumps.redis(url, ["ZRANGE", "runtime:beats", 0, -1])
        dumps.redis(url, *(["ZADD", "runtime:beats", LONG_AGO, each] for each in processes))
    else:
        dumps.sql(url, f"UPDATE runtime_processes SET beat_at = {LONG_AGO}")


def main(folder):
    folder.mkdir()
    python = [sys.executable, "-P", "-m"]
    with ExitStack() as stack:
        sqlite = f"sqlite:///{stack.enter_context(TemporaryDirectory())}/chats.db"
        servers = [stack.enter_context(databases.running(kind)) for kind in databases.KINDS]
        for url in (sqlite, *(each.new_database() for each in servers)):
            subprocess.run([*python, __spec__.name, url], check=True, timeout=120)
            _age_heartbeats(url)
            (folder / dumps.FILES[dumps.kind_of(url)]).write_text(dumps.dump(url), "utf-8")
        export = ["export", "--storage", sqlite, "--output", folder / "export.jsonl"]
        subprocess.run([*python, "runtime", *export], check=True)


if __name__ == "__main__":
    if "://" in sys.argv[1]:
        anyio.run(_live_and_die, sys.argv[1])
    else:
        main(Path(sys.argv[1]))
