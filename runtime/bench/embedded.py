"""A runtime in this process, as a target."""

import re
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio

from runtime import (
    Agent,
    Limits,
    ModelError,
    OpenAIChat,
    RollingSummary,
    Runtime,
    Session,
    SessionRuntimeError,
    SlidingWindow,
    model_for,
    open_runtime,
)
from runtime.bench.checks import Transcript
from runtime.bench.machine import resident_bytes, resident_bytes_of
from runtime.bench.markers import PREFIX, find_markers
from runtime.bench.plan import Embedded
from runtime.bench.scripted import echo
from runtime.bench.target import ResourceUse, TargetError
from runtime.model import Completion, Connections, LlmCall, Model, Prompt, Sink


class _TimedModel:
    """Notes when each session's call first gets a slot."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.endpoint = model.endpoint
        self.rate_limit = model.rate_limit
        self.max_retries = model.max_retries
        self.max_tokens = model.max_tokens
        self.called: dict[str, float] = {}

    def render(self, prompt: Prompt) -> str:
        return self._model.render(prompt)

    async def run(self, call: LlmCall, connections: Connections, sink: Sink) -> Completion:
        for marker in find_markers(call.text[call.text.rfind(PREFIX) :]):
            self.called.setdefault(marker.token, time.monotonic())
        return await self._model.run(call, connections, sink)


class EmbeddedTarget:
    shares_process = True

    def __init__(self, rt: Runtime, model: _TimedModel, storage: str) -> None:
        self._rt = rt
        self._called = model.called
        self._storage = storage

    async def ask(
        self,
        own: Transcript,
        text: str,
        on_text: Callable[[str], None],
        on_restart: Callable[[], None],
    ) -> float | None:
        try:
            with _by_kind():
                async with self._session(own).stream(text) as turn:
                    own.accepted.add(own.asked)
                    async for piece in turn.text():
                        on_text(piece)
            return self._called.get(own.token)
        finally:
            self._called.pop(own.token, None)

    async def history(self, own: Transcript) -> list[tuple[str, str]]:
        with _by_kind():
            return [(each.role, each.text) for each in await self._session(own).history()]

    async def delete(self, own: Transcript) -> None:
        with _by_kind():
            await self._session(own).delete()

    async def resource_use(self) -> ResourceUse:
        disk = await anyio.to_thread.run_sync(_sqlite_bytes, self._storage)
        workers, memory = self._rt.statistics().workers, resident_bytes()
        if memory is not None:
            memory += sum(map(resident_bytes_of, workers.pids))
        return ResourceUse(time.process_time() + workers.cpu_seconds, memory, disk)

    def _session(self, own: Transcript) -> Session:
        return self._rt.scope(f"bench-{own.tenant}", "bench", "bench").session(own.name)


@asynccontextmanager
async def open_embedded(
    plan: Embedded, scripted_url: str | None, tool_rounds: int, window: int | None
) -> AsyncIterator[EmbeddedTarget]:
    if plan.model:
        chat = model_for(
            plan.api,
            plan.model,
            base_url=plan.base_url,
            reasoning_effort=plan.reasoning_effort,
            max_tokens=plan.max_tokens,
            extra_headers=plan.headers,
        )
    else:
        chat = OpenAIChat("scripted", base_url=scripted_url, api_key="")
    model, limits = _TimedModel(chat), Limits(max_concurrency=plan.max_concurrency)
    agent = Agent(
        # The timed model would stay on the loop, so with workers the wait for a slot is not known.
        chat if plan.call_workers else model,
        tools=[echo] if tool_rounds else [],
        max_tool_rounds=tool_rounds or 1,
        memory=SlidingWindow(window) if window else RollingSummary(),
    )
    with ExitStack() as stack:
        storage = plan.storage or f"sqlite:///{stack.enter_context(TemporaryDirectory())}/bench.db"
        async with open_runtime(
            agent, storage=storage, limits=limits, call_workers=plan.call_workers
        ) as rt:
            yield EmbeddedTarget(rt, model, storage)


@contextmanager
def _by_kind() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise TargetError(f"model_{error.kind}") from error
    except SessionRuntimeError as error:
        name = type(error).__name__.removesuffix("Error")
        raise TargetError(re.sub(r"\B(?=[A-Z])", "_", name).lower()) from error


def _sqlite_bytes(storage: str) -> int | None:
    """The pages in use. A file's size would count its log, and miss the reuse of free pages."""
    scheme, _, path = storage.partition(":///")
    if not scheme.lower().startswith("sqlite"):
        return None
    try:
        uri = f"{Path(path).expanduser().resolve().as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            pages, free, size = (
                int(database.execute(f"PRAGMA {name}").fetchone()[0])
                for name in ("page_count", "freelist_count", "page_size")
            )
    except sqlite3.Error:
        return None
    return (pages - free) * size
