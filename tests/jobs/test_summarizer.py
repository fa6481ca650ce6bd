from dataclasses import replace

import anyio
import pytest

from runtime import (
    Actor,
    Agent,
    InvalidInputError,
    Limits,
    ModelError,
    RollingSummary,
    open_runtime,
)
from runtime.storage.memory_writes import ProposeSummary
from runtime.testing import ScriptedModel
from tests.kit import FlakyStorage, dialogue, once, session, texts

pytestmark = pytest.mark.trio


def runtime(writer, storage="memory://", model=None, limits=None, **options):
    agent = Agent(model or ScriptedModel("a"), memory=RollingSummary(model=writer, **options))
    return open_runtime(agent, storage=storage, limits=limits)


async def cut(chat):
    await chat.append(dialogue(15))
    await chat.send("cut")


def request(writer, index):
    return writer.prompts[index].messages[-1].text


async def test_a_summary_is_written_at_once_and_used_from_the_next_cut(storage):
    writer, model = ScriptedModel(["FIRST", "SECOND"]), ScriptedModel("a")
    async with runtime(writer, storage, model) as rt:
        await cut(session(rt))
        await writer.wait_for_calls(1)
        assert await session(rt).summarize() == "FIRST"
        for number in range(5):
            await session(rt).send(f"n{number}")
        assert await session(rt).summarize() == "SECOND"
        reasons = {each.text: each.reason for each in (await session(rt).preview("q")).verdicts}
    systems = [prompt.messages[0].text for prompt in model.prompts]
    assert len(set(systems[:5])) == 1
    assert ("> user: q1\n" in systems[0], "FIRST" in systems[0]) == (True, False)
    assert ("> user: q1\n" in systems[5], "> FIRST" in systems[5]) == (False, True)
    assert [reasons[text] for text in ("q5", "q6", "q11")] == ["summary", "digest", "verbatim"]


async def test_turns_go_on_while_a_summary_is_held_back(autojump_clock):
    go = anyio.Event()
    writer = ScriptedModel([[go, "FIRST"], "other", "SECOND"])
    async with runtime(writer) as rt:
        await cut(session(rt))
        await writer.wait_for_calls(1)
        assert rt.statistics().pool.tenants["acme"].running == 1
        for number in range(12):
            await session(rt).send(f"n{number}")
        await cut(session(rt, "other"))
        await writer.wait_for_calls(2)
        assert anyio.current_time() == 0
        go.set()
        await anyio.sleep(1)
        assert await session(rt).summary() == "SECOND"
        assert len(await session(rt).history()) == 2 * (15 + 1 + 12)


async def test_a_late_summary_cannot_revive_a_session_or_reach_its_namesake(autojump_clock):
    go = anyio.Event()
    writer = ScriptedModel(lambda prompt: [go, "OLD"])
    async with runtime(writer) as rt:
        for name in ("gone", "reused"):
            await cut(session(rt, name))
            await session(rt, name).summary()
        await writer.wait_for_calls(2)
        for name in ("gone", "reused"):
            await session(rt, name).delete()
        await session(rt, "reused").append(dialogue(30))
        go.set()
        await anyio.sleep(1)
        assert [key.conversation async for key in rt.session_keys()] == ["reused"]
        assert await session(rt, "reused").summary() is None


async def test_a_changed_fact_reaches_the_second_request_in_both_forms(storage):
    writer = ScriptedModel(["Lives in Oslo.", "Lives in Rome."])
    async with runtime(writer, storage, prompt="Sum up.") as rt:
        for city in ("Oslo", "Rome"):
            await session(rt).append([{"role": "user", "content": f"I moved to {city}"}])
            await session(rt).append(dialogue(20))
            await session(rt).summarize()
    assert writer.prompts[1].messages[0].text.startswith("Sum up.")
    assert "Lives in Oslo." in request(writer, 1)
    assert "I moved to Rome" in request(writer, 1)
    assert "I moved to Oslo" not in request(writer, 1)


async def test_a_long_span_goes_in_pieces_and_a_rerun_goes_on_from_the_last(autojump_clock):
    steps = ["S" * 99, ModelError("down", kind="unavailable")]
    writer = ScriptedModel(lambda prompt: steps.pop(0) if steps else "S" * 99)
    async with runtime(writer, piece_chars=100, summary_chars=9) as rt:
        await session(rt).append([*dialogue(9), {"role": "user", "content": "#" * 450}])
        await session(rt).append(dialogue(30, first=10))
        with pytest.raises(ModelError):
            await session(rt).summarize()
        assert await session(rt).summarize() == "S" * 9
    pieces = [request(writer, n).split("messages:\n")[1] for n in range(len(writer.prompts))]
    assert max(map(len, pieces)) <= 100
    assert pieces.pop(1) == pieces[1]
    assert "".join(pieces).split()[1::2] == [
        each["content"] for each in (*dialogue(9), {"content": "#" * 450}, *dialogue(20, first=10))
    ]


async def test_failed_turns_never_reach_a_summary(autojump_clock):
    writer, model = ScriptedModel("S"), ScriptedModel([["half", ModelError("x", kind="timeout")]])
    async with runtime(writer, model=model) as rt:
        with pytest.raises(ModelError):
            await session(rt).send("lost")
        await session(rt).append(dialogue(15))
        await session(rt).summarize()
    assert request(writer, 0).split("messages:\n")[1].startswith("user: q1\n")


async def test_a_failed_call_or_write_is_tried_again_with_backoff(autojump_clock):
    storage, times = FlakyStorage(), []
    storage.fail = once(ProposeSummary)

    def script(prompt):
        times.append(anyio.current_time())
        return ModelError("down", kind="unavailable") if len(times) < 3 else "S"

    async with runtime(ScriptedModel(script), storage) as rt:
        await cut(session(rt))
        await anyio.sleep(2)
        assert "> user: q1" in texts(await session(rt).preview("q"))[0]
        await anyio.sleep(10)
        assert await session(rt).summary() == "S"
    assert times == pytest.approx([0, 1, 3, 7], rel=0.25)


async def test_the_sweep_takes_up_sessions_that_are_not_in_memory(autojump_clock):
    storage = FlakyStorage()
    async with runtime(None, storage) as plain:
        await cut(session(plain, "before"))
        with pytest.raises(InvalidInputError, match="RollingSummary"):
            await session(plain, "before").summarize()
        async with runtime(ScriptedModel("S"), storage) as rt:
            await anyio.sleep(1)
            assert await session(rt, "before").summary() == "S"
            await cut(session(plain, "after"))
            await anyio.sleep(60)
            assert await session(rt, "after").summary() == "S"
            assert rt.statistics().registry.sessions == 0


async def test_a_summary_waits_behind_its_tenants_turns(autojump_clock):
    model = ScriptedModel("a", delay=0.1)
    async with runtime(model, model=model, limits=Limits(max_concurrency=1)) as rt:
        await session(rt).append(dialogue(15))
        await session(rt).start("cut")
        await anyio.sleep(0.05)
        await session(rt, "other").send("urgent")
        await model.wait_for_calls(3)
    assert [request(model, n)[:6] for n in range(3)] == ["cut", "urgent", "The su"]


async def test_failing_sessions_hold_no_job_and_are_asked_about_less_and_less(
    autojump_clock, monkeypatch
):
    monkeypatch.setattr("runtime.jobs.summarizer.MAX_JOBS", 2)
    revoked = ScriptedModel(lambda prompt: ModelError("revoked", kind="auth"), name="revoked")

    def factory(key):
        writer = ScriptedModel("S") if key.tenant == "good" else revoked
        return Agent(ScriptedModel(), memory=RollingSummary(model=writer))

    async with open_runtime(factory, storage="memory://") as rt:
        for tenant in ("bad1", "bad2", "good"):
            await cut(session(rt, tenant=tenant))
            await anyio.sleep(0.1)
        assert await session(rt, tenant="good").summary() == "S"
        await anyio.sleep(1000)
    assert 2 * 9 <= len(revoked.prompts) <= 2 * 11


async def test_a_piece_that_is_refused_is_passed_over(autojump_clock):
    steps = [ModelError("no", kind="content_filter")]
    writer = ScriptedModel(lambda prompt: steps.pop() if steps else "S")
    async with runtime(writer, piece_chars=60) as rt:
        await session(rt).append(dialogue(20))
        assert await session(rt).summarize() == "S"


async def test_no_more_of_a_long_turn_is_sent_once_its_session_is_deleted(autojump_clock):
    writer = ScriptedModel("S", delay=1)
    async with runtime(writer, piece_chars=100) as rt:
        await session(rt).append([{"role": "user", "content": "x" * 5000}])
        await cut(session(rt))
        await writer.wait_for_calls(2)
        await session(rt).delete()
        await anyio.sleep(100)
    assert len(writer.prompts) == 2


async def test_closing_cuts_a_summary_short_and_the_next_runtime_writes_it(autojump_clock, caplog):
    storage, writer = FlakyStorage(), ScriptedModel([[999, "never"], "S"])
    async with runtime(writer, storage) as rt:
        await cut(session(rt))
        await writer.wait_for_calls(1)
    assert anyio.current_time() == 0
    async with runtime(writer, storage) as rt:
        await anyio.sleep(1)
        assert await session(rt).summary() == "S"
    assert not caplog.records


async def test_a_crash_in_a_sweep_restarts_the_summarizer_and_spares_the_runtime(autojump_clock):
    errors = [KeyError("bug")]

    class Broken(FlakyStorage):
        async def scan(self, scan):
            if scan.behind and errors:
                raise errors.pop()
            return await super().scan(scan)

    async with runtime(ScriptedModel("S"), Broken()) as rt:
        await cut(session(rt))
        await anyio.sleep(1)
        assert (await session(rt).summary(), rt.statistics().actors.restarts) == ("S", 1)


@pytest.mark.trio
async def test_closing_gives_its_grace_to_a_summary_that_a_caller_waits_for(autojump_clock):
    writer, heard = ScriptedModel("A summary", delay=1), []

    class Job(Actor):
        async def receive(self, chat):
            heard.append(await chat.summarize())

    agent = Agent(ScriptedModel(), memory=RollingSummary(model=writer))
    async with open_runtime(agent, storage="memory://") as rt:
        await session(rt).append(dialogue(30))
        (await rt.actors.spawn(Job)).tell_nowait(session(rt))
        await writer.wait_for_calls(1)
    assert heard == ["A summary"]


class Capped(ScriptedModel):
    async def run(self, call, connections, sink):
        completion = await super().run(call, connections, sink)
        is_cut = completion.message.text == "The user"
        return replace(completion, finish_reason="length") if is_cut else completion


@pytest.mark.parametrize("worse", ["The user", "<think>Let me see", "Let me see.</think> "])
async def test_a_summary_is_not_replaced_by_reasoning_or_by_a_cut_text(worse):
    async with runtime(Capped(["Hm.</think>\nThe code is 4417.", worse])) as rt:
        await session(rt).append(dialogue(20))
        await session(rt).summarize()
        await session(rt).append(dialogue(20))
        with pytest.raises(ModelError, match="summary"):
            await session(rt).summarize()
        assert await session(rt).summary() == "The code is 4417."


async def test_a_piece_that_is_refused_for_no_known_cause_is_halved():
    def small_context(prompt):
        return ModelError("No.", kind="bad_request") if len(texts(prompt)[1]) > 2000 else "DONE"

    async with runtime(ScriptedModel(small_context)) as rt:
        await session(rt).append(dialogue(200))
        assert await session(rt).summarize() == "DONE"
