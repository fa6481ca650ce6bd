"""Every attempt at a model call is counted, whoever makes it and however it ends."""

from datetime import date, datetime

import anyio
import pytest

from runtime import (
    Agent,
    Charge,
    Fallback,
    Handler,
    InvalidInputError,
    LlmCall,
    ModelError,
    OpenAIChat,
    Prompt,
    PromptMessage,
    Recall,
    Role,
    RollingSummary,
    StorageError,
    Usage,
    llm_task,
    open_runtime,
)
from runtime.metering import meter
from runtime.model import Completion, Endpoint
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel, ScriptedServer
from runtime.values.embeddings import Vectors
from tests.kit import Connection, FlakyStorage, call, crashing, dialogue, first_piece, once, session

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def running(agent, storage="memory://", **options):
    agent = Agent(agent) if isinstance(agent, ScriptedModel) else agent
    return open_runtime(agent, storage=storage, **options)


async def split(rt, field):
    rows = await rt.charges("acme", by=[field])
    return {getattr(row, field): (row.calls, row.usage) for row in rows}


async def test_retries_fallbacks_and_tool_rounds_are_each_a_call(storage):
    def find() -> str:
        """Find it."""
        return "found"

    down = ModelError("Down.", kind="unavailable", retry_after=0.001)
    first = ScriptedModel(lambda _: down, name="first")
    second = ScriptedModel([down, ["Wait", call("find")], "a b c"], name="second", max_retries=1)
    async with running(Agent(Fallback([first, second]), tools=[find]), storage) as rt:
        reply = await session(rt).send("one two")
        by_model = await split(rt, "model")
    assert by_model == {"first": (len(first.calls), Usage()), "second": (3, reply.usage)}


async def test_a_cancelled_reply_is_estimated_and_marked():
    async with running(ScriptedModel([["word " * 100, anyio.Event()]])) as rt:
        turn = await session(rt).start("x" * 400)
        await first_piece(turn)
        await turn.cancel()
        assert await rt.charges("acme") == [
            Charge("acme", calls=1, usage=Usage(94, 112), estimated=Usage(94, 112))
        ]


async def test_a_typed_reply_that_broke_off_unseen_is_estimated_and_its_retry_is_not():
    cut = ModelError("Cut.", kind="incomplete", retry_after=0.001)
    async with running(ScriptedModel([["x" * 40, cut], "7"], max_retries=1)) as rt:
        reply = await session(rt).send("q", output=int)
        [row] = await rt.charges("acme")
    assert (row.calls, row.estimated.output_tokens) == (2, 9)
    assert row.usage == row.estimated + reply.usage


@pytest.mark.parametrize("usage", [Usage(), Usage(-1, 5), Usage(2**40, 1)])
@on_asyncio
async def test_missing_or_absurd_usage_is_estimated_and_any_name_is_stored(usage, sqlite):
    class Odd(ScriptedModel):
        async def run(self, call, connections, sink):
            sink.text("12345678")
            return Completion(PromptMessage(Role.ASSISTANT, "12345678"), "stop", usage)

    model = Odd()
    model.endpoint = Endpoint("odd://", "a\x1fb\ud800" + "c" * 500)
    async with running(model, sqlite) as rt:
        await rt.scope("acme", "u1").complete([{"role": "user", "content": "1234"}])
        [row] = await rt.charges("acme", by=["model"])
    assert row.usage == row.estimated == Usage(6, 2)
    assert row.model == "a\ufffdb\ufffd" + "c" * 124


class Embedder:
    endpoint, rate_limit = Endpoint("local://", "vectors"), None

    def __init__(self):
        self.calls, self.was_called = 0, anyio.Event()

    async def embed(self, texts, connections):
        self.calls += 1
        self.was_called.set()
        vectors = Vectors(b"\0\0\x80?" for _ in texts)
        vectors.usage = Usage(7)
        return vectors


async def test_summaries_embeddings_completions_and_tasks_have_their_purposes():
    model, writer, embedder = ScriptedModel("a b"), ScriptedModel("short"), Embedder()
    memory = RollingSummary(model=writer, max_messages=4, keep_messages=2)
    agent = Agent(model, memory=memory, recall=Recall(embeddings=embedder))
    async with running(agent, storage := MemoryStorage()) as rt:
        await session(rt).append(dialogue(6))
        await session(rt).summarize()
        await session(rt).wait_until_indexed()
        await rt.scope("acme", "u2").complete([{"role": "user", "content": "q"}])
        request = LlmCall("s", model.render(Prompt((PromptMessage(Role.USER, "x y z"),))))
        await rt.pool.run(llm_task(ScriptedModel("a"), request, runs_in="loop"), tenant="acme")
    async with running(model, storage) as rt:
        asked = sum(len(each.text.split()) for each in writer.prompts[0].messages)
        assert await split(rt, "purpose") == {
            "complete": (1, Usage(1, 2)),
            "embedding": (embedder.calls, Usage(7 * embedder.calls)),
            "summary": (1, Usage(asked, 1)),
            "task": (1, Usage(3, 1)),
        }


@on_asyncio
async def test_calls_in_a_worker_are_counted():
    async with ScriptedServer(["a b c", ["word " * 8, anyio.Event()]]) as server:
        model = OpenAIChat("m", base_url=server.base_url, api_key="k")
        async with running(Agent(model), call_workers=1) as rt:
            reply = await session(rt).send("q")
            turn = await session(rt).start("q")
            await first_piece(turn)
            await turn.cancel()
            [row] = await rt.charges("acme")
            assert rt.statistics().workers.sent == row.calls == 2
    assert (row.usage, row.estimated.output_tokens) == (reply.usage + row.estimated, 9)


@pytest.mark.parametrize(
    ("how", "usage", "estimated"),
    [
        ("in the slot", Usage(5, 6, 1), Usage()),
        ("in a nested slot", Usage(5, 6, 1), Usage()),
        ("after the slot", Usage(5, 6, 1), Usage()),
        ("never", Usage(50, 2), Usage(50, 2)),
    ],
)
async def test_a_handlers_call_is_counted_once_as_reported_or_else_estimated(how, usage, estimated):
    async def body(turn):
        async with turn.model_slot("own", tokens=50) as slot:
            turn.text("12345678")
            if how == "in the slot":
                slot.report_usage(Usage(5))
                slot.report_usage(Usage(0, 6, 1))
            elif how == "in a nested slot":
                async with turn.model_slot("own") as inner:
                    inner.report_usage(usage)
        if how == "after the slot":
            turn.report_usage(usage, "own")

    async with running(Handler(body)) as rt:
        await session(rt).send("q")
        assert await rt.charges("acme", by=["model"]) == [
            Charge("acme", model="own", calls=1, usage=usage, estimated=estimated)
        ]


@pytest.mark.parametrize("fault", ["fail", "lose_answer"])
async def test_a_commit_that_failed_neither_loses_nor_doubles_a_count(fault):
    storage = FlakyStorage()
    setattr(storage, fault, once(meter.AddCounts))
    async with running(ScriptedModel("a b"), storage) as rt:
        for name in "ab":
            await rt.scope("acme", name).complete([{"role": "user", "content": "q"}])
            await rt.charges()
        assert await split(rt, "user") == {"a": (1, Usage(1, 2)), "b": (1, Usage(1, 2))}


async def test_a_stored_reply_has_its_count_with_no_commit_of_its_own(monkeypatch):
    monkeypatch.setattr(meter, "FLUSH_DELAY", 3600)
    storage = MemoryStorage()
    async with crashing(Agent(ScriptedModel("a b")), storage) as rt:
        await session(rt).send("q")
        assert rt.statistics().storage.commits == 2
    async with running(ScriptedModel(), storage) as rt:
        assert await split(rt, "purpose") == {"turn": (1, Usage(1, 2))}


async def test_a_count_with_no_commit_to_ride_in_is_stored_by_itself(monkeypatch):
    monkeypatch.setattr(meter, "FLUSH_DELAY", 0)
    storage, stored = FlakyStorage(), anyio.Event()
    storage.lose_answer = lambda writes: isinstance(writes[-1], meter.AddCounts) and stored.set()
    async with crashing(Agent(ScriptedModel("a b")), storage) as rt:
        await rt.scope("acme", "u1").complete([{"role": "user", "content": "q"}])
        await stored.wait()
    async with running(ScriptedModel(), storage) as rt:
        assert await split(rt, "purpose") == {"complete": (1, Usage(1, 2))}


async def test_counts_outlast_an_outage_in_bounded_room(monkeypatch):
    monkeypatch.setattr(meter, "_COUNTS_PER_BATCH", 2)
    monkeypatch.setattr(meter, "_MAX_SEALED", 2)
    async with running(ScriptedModel("a"), storage := FlakyStorage()) as rt:
        storage.down = True
        for user in "abcdefg":
            await rt.scope("acme", user).complete([{"role": "user", "content": "q"}])
        with pytest.raises(StorageError):
            await rt.charges()
        storage.down = False
        calls = {user: calls for user, (calls, _) in (await split(rt, "user")).items()}
    assert sum(calls.values()) == 7
    assert calls[None] >= 3


async def test_no_user_is_named_while_a_process_of_format_1_is_alive():
    async with running(ScriptedModel("a"), Connection(MemoryStorage(), oldest_version=1)) as rt:
        await session(rt).send("q")
        assert await split(rt, "user") == {None: (1, Usage(1, 1))}


@on_asyncio
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"by": "model"}, "by must be a list"),
        ({"by": ["colour"]}, "user, day, model, purpose"),
        ({"since": "2027-01-01"}, "since must be a date"),
        ({"until": datetime.min}, "until must be a date"),
        ({"since": date(2027, 1, 2), "until": date(2027, 1, 1)}, "later than"),
        ({"user": "u1"}, "user needs tenant"),
        ({"tenant": ""}, "tenant is empty"),
    ],
)
async def test_a_bad_query_is_refused(options, cause):
    async with running(ScriptedModel()) as rt:
        with pytest.raises(InvalidInputError, match=cause):
            await rt.charges(**options)
