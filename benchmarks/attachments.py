"""What a process holds for sessions that each have an image, over the same without images."""

import argparse
import gc
import json
import random
import struct
import subprocess
import sys
import tempfile

import anyio
import psutil

from runtime import Agent, Attachment, Limits, open_runtime
from runtime.testing import ScriptedModel

SLOTS = 4
PNG_HEADER = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 1200, 800)


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


async def measure(folder, sessions, size):
    """Resident MB above that of the empty runtime: with every turn open, and with all ended."""
    go, received = anyio.Event(), []

    def script(prompt):
        received.append(sum(map(len, prompt.attachments.values())))
        return [go, "A cat."]

    agent, url = Agent(ScriptedModel(script, record=False)), f"sqlite:///{folder}/chats.db"
    async with open_runtime(agent, storage=url, limits=Limits(max_concurrency=SLOTS)) as rt:
        empty, turns = resident(), []
        for number in range(sessions):
            data = PNG_HEADER + random.Random(number).randbytes(size)
            images = [Attachment(data, "image/png")] if size else []
            chat = rt.scope("acme", f"u{number}").session("chat")
            turns.append(await chat.start("What is this?", attachments=images))
        waiting = resident() - empty
        go.set()
        for turn in turns:
            await turn.result()
        if rt.statistics().registry.sessions != sessions or min(received) < size:
            raise AssertionError("A session left the cache, or a prompt lacked its image.")
        return {"waiting": waiting, "idle": resident() - empty}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=1000)
    parser.add_argument("--bytes", type=int, default=1_000_000)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(anyio.run(measure, args.child, args.sessions, args.bytes)))
        return
    for size in (0, args.bytes):
        with tempfile.TemporaryDirectory() as folder:
            options = [f"--sessions={args.sessions}", f"--bytes={size}", f"--child={folder}"]
            command = [sys.executable, "-m", __spec__.name, *options]
            held = json.loads(subprocess.check_output(command))
        print(
            f"{size * args.sessions / 1e6:.0f} MB of images: {held['waiting']:.1f} MB while the "
            f"turns wait, {held['idle']:.1f} MB when idle"
        )


if __name__ == "__main__":
    main()
