"""The scripted model, in a process of its own.

The child prints its URL, answers each line on stdin with its `CpuPressure` so far, and ends
when stdin closes, so that it cannot outlive its parent.
"""

import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from itertools import takewhile
from typing import NamedTuple

import anyio

from runtime import Prompt, SessionRuntimeError
from runtime.bench.markers import TOOL_PLACE, Marker, find_markers, words, write_report
from runtime.bench.plan import Script
from runtime.model import ToolCall
from runtime.testing import Cut, EndEarly, HttpError, ScriptedServer

_TICK = 0.05


class CpuPressure(NamedTuple):
    """Seconds of CPU, and seconds by which a timer was late in all."""

    cpu: float
    late: float


class ScriptedProcess:
    def __init__(self, child: "subprocess.Popen[str]") -> None:
        self._child = child
        self.base_url = self._read()

    def cpu_pressure(self) -> CpuPressure:
        print(file=self._child.stdin, flush=True)
        return CpuPressure(*json.loads(self._read()))

    def _read(self) -> str:
        assert self._child.stdout
        line = self._child.stdout.readline().strip()
        if not line or line.startswith("!"):
            raise SessionRuntimeError(line[1:] or "The scripted model's process has ended.")
        return line


@contextmanager
def scripted_process(script: Script) -> Iterator[ScriptedProcess]:
    # -P keeps a folder named `runtime` in the working directory from being imported.
    command = [sys.executable, "-P", "-m", __name__, json.dumps(asdict(script))]
    # A new process session keeps Ctrl-C from the child, which must serve until the run has ended.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as child:
        try:
            yield ScriptedProcess(child)
        finally:
            child.kill()


async def echo(text: str) -> str:
    """Return the text."""
    return text


def answer(script: Script, prompt: Prompt) -> list[str | ToolCall | HttpError | Cut | EndEarly]:
    seen = [marker for message in prompt.messages for marker in find_markers(message.text)]
    token = next((each.token for each in reversed(seen) if each.place != TOOL_PLACE), None)
    if token is None:
        return ["This model only answers the benchmark."]
    this_turn = takewhile(lambda message: message.role != "user", reversed(prompt.messages))
    if (done := sum(message.role == "tool" for message in this_turn)) < script.tool_rounds:
        if script.tool:
            return [ToolCall(f"call_{done}", script.tool, script.tool_arguments)]
        arguments = json.dumps({"text": str(Marker(token, TOOL_PLACE))})
        return [ToolCall(f"call_{done}", echo.__name__, arguments)]
    chunks = [write_report(seen, time.monotonic()), *words(token, script.chunks)]
    if random.random() >= script.faults:
        return [*chunks]
    if random.random() < 0.5:
        # A 429 would slow the whole endpoint down, and the run would measure only that.
        return [HttpError(503, headers={"Retry-After": "0"})]
    return [*chunks[: len(chunks) // 2 + 1], Cut() if random.random() < 0.5 else EndEarly()]


async def _serve(script: Script) -> None:
    late = 0.0

    async def keep_time() -> None:
        nonlocal late
        while True:
            due = time.monotonic() + _TICK
            await anyio.sleep(_TICK)
            late += max(0, time.monotonic() - due)

    server = ScriptedServer(
        partial(answer, script),
        delay=script.delay,
        chunk_delay=script.chunk_delay,
        port=script.port,
        record=False,
    )
    async with server, anyio.create_task_group() as tasks:
        tasks.start_soon(keep_time)
        print(server.base_url, flush=True)
        while await anyio.to_thread.run_sync(sys.stdin.readline):
            print(json.dumps([time.process_time(), late]), flush=True)
        tasks.cancel_scope.cancel()


if __name__ == "__main__":
    given = Script(**json.loads(sys.argv[1]))
    try:
        anyio.run(_serve, given, backend_options={"use_uvloop": bool(find_spec("uvloop"))})
    except OSError as error:
        print(f"!Cannot listen on port {given.port}: {error.strerror}. Change --model-port.")
