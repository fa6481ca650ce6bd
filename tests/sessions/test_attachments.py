import base64
import gc
import json
import tracemalloc

import anyio
import pytest

from runtime import (
    Agent,
    Attachment,
    ConflictError,
    Handler,
    InvalidInputError,
    Limits,
    LlmCall,
    ModelError,
    NotFoundError,
    OverloadedError,
    RateLimit,
    Recall,
    RollingSummary,
    SlidingWindow,
    TokenBudget,
    open_runtime,
)
from runtime.agent.attachments import estimate_rendered
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.files import image, pdf
from tests.kit import Connection, call, dialogue, session, texts

pytestmark = pytest.mark.anyio

CAT, DOG = image(1, "cat.png"), image(2, "dog.png")
MEGABYTE_SIDE = 592


def carried(prompt):
    """The bytes of a prompt's attachments, in order."""
    return [prompt.attachments[ref.id] for each in prompt.messages for ref in each.attachments]


def data_url(attachment):
    return f"data:{attachment.media_type};base64,{base64.b64encode(attachment.data).decode()}"


async def test_an_image_stays_in_the_prompt_after_an_eviction_and_a_restart(sqlite):
    first, second = ScriptedModel("ok"), ScriptedModel("ok", name="other")
    async with open_runtime(Agent(first), storage=sqlite, limits=Limits(max_sessions=1)) as rt:
        await session(rt).send("", attachments=[CAT])
        await session(rt).send("from the cache")
        await session(rt, "other").send("evict it")
        await session(rt).send("from storage")
    async with open_runtime(Agent(second), storage=sqlite) as rt:
        await session(rt).send("after a restart")
        assert (await session(rt).history())[0].attachments == (CAT.ref,)
    prompts = [*first.prompts, *second.prompts]
    assert list(map(carried, prompts)) == [[CAT.data], [CAT.data], [], [CAT.data], [CAT.data]]


async def test_an_attachment_is_read_back_only_through_its_own_session(storage):
    async with open_runtime(Agent(ScriptedModel()), storage=storage) as rt:
        await session(rt).send("look", attachments=[CAT])
        assert await session(rt).attachment(CAT.id) == Attachment(CAT.data, "image/png")
        for other in (session(rt, "b"), session(rt, user="u2"), session(rt, tenant="t2")):
            await other.send("hello")
            with pytest.raises(NotFoundError):
                await other.attachment(CAT.id)
        for wrong in (DOG.id, "", "\ud800\0"):
            with pytest.raises(NotFoundError):
                await session(rt).attachment(wrong)


async def test_erasure_leaves_none_of_its_bytes_in_the_files(sqlite, tmp_path):
    photo = image(3, side=400)
    samples = [photo.data[start : start + 24] for start in range(100, len(photo.data) - 99, 9000)]

    def found():
        files = [path.read_bytes() for path in tmp_path.iterdir() if path.is_file()]
        return sum(any(sample in data for data in files) for sample in samples)

    async with open_runtime(Agent(ScriptedModel()), storage=sqlite) as rt:
        await session(rt).send("look", attachments=[photo])
        assert found() > len(samples) / 2
        await rt.erase_user("acme", "u1")
        assert found() == 0


async def test_append_and_complete_take_attachments_and_data_urls():
    model, report = ScriptedModel("ok"), Attachment(pdf(), "application/pdf", name="r.pdf")
    content = [
        {"type": "text", "text": "Compare."},
        {"type": "image_url", "image_url": {"url": data_url(CAT)}},
        {"type": "file", "file": {"filename": "r.pdf", "file_data": data_url(report)}},
    ]
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": "Done."}]
    async with open_runtime(Agent(model), storage="memory://") as rt:
        await rt.scope("acme", "u1").complete(messages, attachments=[DOG])
        await session(rt).append(messages, attachments=[DOG])
        await session(rt).send("Again.")
        assert (await session(rt).history())[0].attachments[1:] == (report.ref, DOG.ref)
    assert list(map(carried, model.prompts)) == [[CAT.data, report.data, DOG.data]] * 2


@pytest.mark.parametrize(
    ("role", "part", "cause"),
    [
        ("user", {"image_url": {"url": "https://example.com/a.png"}}, "No URL is fetched"),
        ("user", {"image_url": {"url": "data:image/png;base64,a"}}, "valid base64"),
        ("assistant", CAT, "Only a user's message"),
    ],
)
async def test_a_wrong_part_is_refused(role, part, cause):
    async with open_runtime(Agent(ScriptedModel()), storage="memory://") as rt:
        with pytest.raises(InvalidInputError, match=cause):
            await session(rt).append([{"role": role, "content": [part]}])


@pytest.mark.parametrize(
    "limit",
    [{"max_attachments": 1}, {"max_attachment_bytes": 99}, {"max_total_attachment_bytes": 400}],
)
async def test_a_message_past_a_limit_is_refused_and_nothing_is_stored(limit):
    limits, cause = Limits(**limit), f"Limits.{min(limit)}"
    async with open_runtime(Agent(ScriptedModel()), storage="memory://", limits=limits) as rt:
        with pytest.raises(InvalidInputError, match=cause):
            await session(rt).send("look", attachments=[CAT, DOG])
        for take in (session(rt).append, rt.scope("acme", "u1").complete):
            with pytest.raises(InvalidInputError, match=cause):
                await take([{"role": "user", "content": [CAT, DOG]}])
        assert await session(rt).history() == []


@pytest.mark.parametrize("limit", [{"max_attachments": 2}, {"max_total_attachment_bytes": 600}])
async def test_past_a_prompts_limit_the_oldest_become_placeholders(limit):
    model, third = ScriptedModel("ok"), image(3)
    async with open_runtime(Agent(model), storage="memory://", limits=Limits(**limit)) as rt:
        await session(rt).send("two", attachments=[CAT, DOG])
        preview = await session(rt).preview("one", attachments=[third])
        await session(rt).send("one", attachments=[third])
    assert carried(model.prompts[-1]) == [DOG.data, third.data]
    assert texts(model.prompts[-1])[0] == "[image: cat.png] (not shown)\ntwo"
    assert preview.messages == model.prompts[-1].messages


async def test_a_request_id_tells_attachments_apart_and_a_saved_question_is_adopted():
    model = ScriptedModel("ok")
    async with open_runtime(Agent(model), storage="memory://") as rt:
        chat = session(rt)
        await chat.append([{"role": "user", "content": "look"}], attachments=[CAT])
        for _ in range(2):
            assert (await chat.send("look", attachments=[CAT], request_id="r")).turn == 1
        with pytest.raises(ConflictError):
            await chat.send("look", attachments=[DOG], request_id="r")
    assert list(map(carried, model.prompts)) == [[CAT.data]]


async def test_a_budget_counts_an_image_by_its_area_and_not_by_its_bytes():
    model = ScriptedModel("ok")
    photos = [image(seed, side=MEGABYTE_SIDE) for seed in range(3)]  # 467 tokens each.
    agent = Agent(model, budget=TokenBudget(1200, reply_tokens=100), memory=SlidingWindow())
    async with open_runtime(agent, storage="memory://") as rt:
        for photo in photos:
            await session(rt).send("look", attachments=[photo])
        with pytest.raises(ModelError, match="over its budget"):
            await session(rt).send("look", attachments=photos)
    assert len(carried(model.prompts[1])) == 2
    assert photos[0].id not in model.prompts[2].attachments


async def test_a_rate_limit_is_charged_the_estimate(monkeypatch):
    model = ScriptedModel("ok", rate_limit=RateLimit(tokens_per_minute=10**9))
    photo, charged = image(side=MEGABYTE_SIDE), []
    async with open_runtime(Agent(model), storage="memory://") as rt:
        limits = rt._services.resources.limits
        acquire = limits.acquire
        monkeypatch.setattr(
            limits, "acquire", lambda *a, **k: charged.append(a[1]) or acquire(*a, **k)
        )
        await session(rt).send("look", attachments=[photo])
    as_task = [model.calls[0], LlmCall("s", json.dumps({"url": data_url(photo)}))]
    for tokens in (*charged, *(estimate_rendered(model, each) for each in as_task)):
        assert photo.ref.tokens < tokens < photo.ref.tokens + 150


@pytest.mark.parametrize("has_own_client", [False, True])
async def test_the_pages_that_a_file_claims_cannot_use_up_a_shared_rate(
    has_own_client, monkeypatch
):
    async def body(turn):
        async with turn.model_slot():
            return "ok"

    model, charged = ScriptedModel("ok"), []
    files = [Attachment(pdf(400 + more), "application/pdf") for more in range(3)]
    agent = Handler(body) if has_own_client else Agent(model)
    async with open_runtime(agent, storage="memory://") as rt:
        limits = rt._services.resources.limits
        acquire = limits.acquire
        monkeypatch.setattr(
            limits, "acquire", lambda *a, **k: charged.append(a[1]) or acquire(*a, **k)
        )
        await session(rt).send("look", attachments=files)
    charged += [estimate_rendered(model, each) for each in model.calls]
    assert {tokens // 1000 for tokens in charged} == {250}


async def test_few_of_a_tenants_handlers_hold_large_files_at_once():
    large, holders, may_end = image(side=700), [], anyio.Event()

    async def body(turn):
        await turn.attachment(turn.messages[-1].attachments[0])
        holders.append(turn.question)
        if turn.question == "flood":
            await may_end.wait()
        return "ok"

    limits = Limits(max_concurrency=2)
    async with open_runtime(Handler(body), storage="memory://", limits=limits) as rt:
        turns = [await session(rt, str(n)).start("flood", attachments=[large]) for n in range(5)]
        await session(rt).send("small", attachments=[image()])
        await session(rt, tenant="quiet").send("quiet", attachments=[large])
        at_once = holders.count("flood")
        may_end.set()
        assert [(await turn.result()).text for turn in turns] == ["ok"] * 5
    assert at_once <= 2


async def test_a_handler_that_gets_no_room_for_large_files_says_so(monkeypatch):
    monkeypatch.setattr("runtime.sessions.handler_files._MAX_WAIT", 0)
    large = image(side=700)

    async def body(turn):
        await turn.attachment(turn.messages[-1].attachments[0])
        if turn.question == "outer":
            with pytest.raises(OverloadedError, match="max_concurrency"):
                await session(rt, "other").send("inner", attachments=[large])
        return "ok"

    limits = Limits(max_concurrency=1)
    async with open_runtime(Handler(body), storage="memory://", limits=limits) as rt:
        assert (await session(rt).send("outer", attachments=[large])).text == "ok"


async def test_digests_summaries_and_recall_get_a_placeholder():
    model, writer = ScriptedModel("ok"), ScriptedModel("A summary.")
    digest = Agent(model, memory=RollingSummary(max_messages=4, keep_messages=2))
    recalling = Agent(model, memory=SlidingWindow(2), recall=Recall())
    summarizing = Agent(model, memory=RollingSummary(max_messages=4, keep_messages=2, model=writer))
    for agent, reader in ((digest, model), (recalling, model), (summarizing, writer)):
        async with open_runtime(agent, storage="memory://") as rt:
            await session(rt).send("", attachments=[CAT])
            await session(rt).append(dialogue(3))
            await session(rt).send("Which cat was that?")
            if reader is writer:
                await session(rt).summarize()
        assert "user: [image: cat.png]" in "".join(texts(reader.prompts[-1]))
        assert not reader.prompts[-1].attachments


@pytest.mark.parametrize(
    ("result", "text", "files"),
    [
        (CAT, "[image: cat.png]", [CAT]),
        (["Two:", CAT, {"n": 2}, DOG], 'Two:\n{"n":2}', [CAT, DOG]),
        ({"n": 2, "pets": [CAT]}, '{"n":2,"pets":["[image: cat.png]"]}', [CAT]),
        ([{"photo": CAT}], '[{"photo":"[image: cat.png]"}]', [CAT]),
        ([{"photo": CAT}, DOG], '{"photo":"[image: cat.png]"}', [CAT, DOG]),
        (["Three:", CAT, DOG, CAT], "Three:\n[Its files were left out. The number of", []),
    ],
)
async def test_a_tool_returns_attachments(storage, result, text, files):
    def look():
        return result

    model, limits = ScriptedModel([call("look"), "ok", "ok"]), Limits(max_attachments=2)
    async with open_runtime(Agent(model, tools=[look]), storage=storage, limits=limits) as rt:
        await session(rt).send("look")
        await session(rt).send("again")
        stored = (await session(rt).history())[2]
    assert stored.text.startswith(text)
    assert (stored.attachments, stored.is_error) == (tuple(each.ref for each in files), False)
    assert list(map(carried, model.prompts[1:])) == [[each.data for each in files]] * 2


async def test_a_resumed_turn_keeps_its_attachments():
    storage, model = MemoryStorage(), ScriptedModel("ok")
    limits = Limits(shutdown_grace=0)
    stuck = Agent(ScriptedModel([[anyio.Event()]]))
    async with open_runtime(stuck, storage=storage, resume=True, limits=limits) as rt:
        await session(rt).start("look", attachments=[CAT])
    async with open_runtime(Agent(model), storage=storage, resume=True) as rt:
        assert (await (await session(rt).turn(1)).result()).text == "ok"
    assert carried(model.prompts[0]) == [CAT.data]


async def test_an_attachment_that_storage_lost_does_not_fail_its_session():
    storage, model = MemoryStorage(), ScriptedModel("ok")
    async with open_runtime(Agent(model), storage=storage) as rt:
        await session(rt).send("look", attachments=[CAT, DOG])
        del storage._by_key[session(rt).key].blobs[CAT.id]
        await session(rt).send("again")
    assert carried(model.prompts[-1]) == [DOG.data]
    assert "[image: cat.png] (not shown)" in texts(model.prompts[-1])[0]


async def test_a_session_goes_on_with_a_model_that_refuses_its_earlier_image():
    refusal = ModelError("This model takes only text.", kind="bad_request", status=400)
    blind = ScriptedModel(lambda prompt: refusal if prompt.attachments else "ok")
    async with open_runtime(Agent(ScriptedModel("ok")), storage="memory://") as rt:
        await session(rt).send("look", attachments=[CAT])
        for _ in range(2):
            assert (await session(rt).send("go on", agent=Agent(blind))).text == "ok"
    assert list(map(carried, blind.prompts)) == [[CAT.data], [], []]


async def test_none_is_stored_while_a_process_of_format_1_is_alive():
    storage = Connection(MemoryStorage(), oldest_version=1)
    message = [{"role": "user", "content": [CAT]}]
    async with open_runtime(Agent(ScriptedModel("ok")), storage=storage) as rt:
        with pytest.raises(ConflictError, match="earlier release"):
            await session(rt).send("look", attachments=[CAT])
        with pytest.raises(ConflictError, match="earlier release"):
            await session(rt).append(message)
        assert await session(rt).history() == []
        assert (await rt.scope("acme", "u1").complete(message)).text == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_neither_waiting_turns_nor_idle_sessions_hold_the_bytes(sqlite, anyio_backend):
    go = anyio.Event()
    model = ScriptedModel(lambda _: [go, "ok"], record=False)
    count, size = 30, len(image(side=MEGABYTE_SIDE).data)

    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / size

    async def send(number):
        chat = session(rt, f"c{number}")
        await chat.send("look", attachments=[image(number, side=MEGABYTE_SIDE)])

    async with open_runtime(Agent(model), storage=sqlite, limits=Limits(max_concurrency=1)) as rt:
        tracemalloc.start()
        try:
            async with anyio.create_task_group() as tasks:
                for number in range(count):
                    tasks.start_soon(send, number)
                while rt.statistics().storage.writes < count or not model.running:
                    await anyio.wait_all_tasks_blocked()
                await anyio.wait_all_tasks_blocked()
                waiting = held()
                go.set()
            idle = held()
        finally:
            tracemalloc.stop()
    # The one call in flight has its bytes, and copies of them in base64.
    assert waiting < 7
    assert idle < 2
