"""Where an attempt at a model call runs: in the least busy worker, or else on the loop."""

import logging
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio

from runtime.errors import InvalidInputError, SessionRuntimeError
from runtime.values.limits import Limits
from runtime.values.model import Completion, Connections, LlmCall, Model, Sink
from runtime.workers.link import WorkerLink
from runtime.workers.packing import ModelPacker

logger = logging.getLogger("runtime")

MAX_WORKERS = 64


@dataclass(frozen=True, slots=True)
class WorkerStatistics:
    """A snapshot of the call workers. Without `call_workers` it is empty.

    Attributes:
        pids: The process ids of the workers that are ready.
        calls: The calls that are in workers now.
        sent: The attempts that have gone to a worker.
        kept_on_loop: The attempts that ran on the loop, since their model could not be sent.
        deaths: The workers that died, hung or could not start.
        cpu_seconds: The CPU time of all workers so far, as of the last call that each ended.
    """

    pids: tuple[int, ...] = ()
    calls: int = 0
    sent: int = 0
    kept_on_loop: int = 0
    deaths: int = 0
    cpu_seconds: float = 0.0


class CallWorkers:
    """Runs attempts at model calls. `connections` is for those that run on the loop."""

    def __init__(self, connections: Connections, links: Sequence[WorkerLink]) -> None:
        self.connections = connections
        self._links = links
        self._packer = ModelPacker()
        self._sent = self._kept_on_loop = 0

    async def run(self, model: Model, call: LlmCall, sink: Sink) -> Completion:
        """Do what `model.run` does."""
        if self._links:
            if (packed := self._packer.pack(model)) is not None:
                link = min(self._links, key=lambda link: (link.pid is None, len(link.calls)))
                self._sent += 1
                if (completion := await link.call(packed, call, sink)) is not None:
                    return completion
                self._sent -= 1
                if self._packer.refuse(model):
                    name = type(model).__qualname__
                    logger.warning("A call worker cannot import %s, so it runs on the loop.", name)
            self._kept_on_loop += 1
        return await model.run(call, self.connections, sink)

    def statistics(self) -> WorkerStatistics:
        links = self._links
        return WorkerStatistics(
            pids=tuple(link.pid for link in links if link.pid is not None),
            calls=sum(len(link.calls) for link in links),
            sent=self._sent,
            kept_on_loop=self._kept_on_loop,
            deaths=sum(link.deaths for link in links),
            cpu_seconds=sum((link.cpu_seconds for link in links), 0.0),
        )


def check_call_workers(number: object) -> int:
    if type(number) is not int or not 0 <= number <= MAX_WORKERS:
        raise InvalidInputError(f"call_workers must be a whole number from 0 to {MAX_WORKERS}.")
    if number and sys.platform == "win32":
        raise InvalidInputError("call_workers is not supported on Windows. Leave it at 0.")
    return number


@asynccontextmanager
async def open_call_workers(
    number: int, connections: Connections, limits: Limits, fast: bool
) -> AsyncIterator[CallWorkers]:
    """Start the workers and wait until they are ready. Leaving kills them."""
    links = [WorkerLink(limits.max_concurrency, fast, limits.max_silence) for _ in range(number)]
    async with anyio.create_task_group() as tasks:
        for link in links:
            tasks.start_soon(link.run)
        for link in links:
            if failure := await link.wait_started():
                raise SessionRuntimeError(
                    f"A call worker {failure}. It runs {sys.executable}, and writes its errors to "
                    "this process's stderr. With call_workers=0, calls run on the loop."
                )
        yield CallWorkers(connections, links)
        tasks.cancel_scope.cancel()
