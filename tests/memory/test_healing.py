import pytest

from runtime import Agent, ModelError, RollingSummary, SlidingWindow, open_runtime
from runtime.memory.healing import FIT_TURNS
from runtime.testing import ScriptedModel
from tests.kit import session, texts

pytestmark = pytest.mark.anyio
memories = pytest.mark.parametrize("memory", [SlidingWindow(30), RollingSummary()])
LONG = [{"role": role, "content": "long " * 120} for role in ("user", "assistant") * 6]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def size(prompt):
    return len("".join(texts(prompt)))


def server(refuses, kind="bad_request", name="scripted", **fields):
    """A model that refuses some prompts in words that no list holds, and counts them."""

    def answer(prompt):
        if not refuses(prompt):
            return "fine " * 40
        model.refusals += 1
        return ModelError("Computer says no.", kind=kind, **fields)

    model = ScriptedModel(answer, name=name)
    model.refusals = 0
    return model


@memories
@pytest.mark.parametrize("kind", ["bad_request", "context_length"])
async def test_an_overflow_heals_and_no_later_turn_pays_again(sqlite, memory, kind):
    model = server(lambda prompt: size(prompt) > 3000, kind)
    async with open_runtime(Agent(model, memory=memory), storage=sqlite) as rt:
        await session(rt).append(LONG)
        await session(rt).send("first")
        assert model.refusals == 2
    async with open_runtime(Agent(model, memory=memory), storage=sqlite) as rt:
        for number in range(25):
            preview = await session(rt).preview(f"q{number}")
            await session(rt).send(f"q{number}")
            assert preview.messages == model.prompts[-1].messages
    assert model.refusals == 2
    assert "q23" in texts(model.prompts[-1])


async def test_what_healed_is_kept_on_every_storage(database):
    model = server(lambda prompt: size(prompt) > 3000)
    for text in ("first", "second"):
        async with open_runtime(Agent(model), storage=database) as rt:
            await session(rt).append(LONG)
            await session(rt).send(text)
    assert model.refusals == 2


@memories
async def test_a_history_that_holds_something_refused_heals(memory):
    model = server(lambda prompt: "POISON" in "".join(texts(prompt)))
    async with open_runtime(Agent(model, memory=memory), storage="memory://") as rt:
        await session(rt).append([*LONG, {"role": "assistant", "content": "POISON"}])
        await session(rt).send("first")
        paid = model.refusals
        for number in range(20):
            await session(rt).send(f"q{number}")
    assert model.refusals == paid <= 4
    assert "q15" in texts(model.prompts[-1])


@pytest.mark.parametrize(
    ("history", "fields", "most_calls"),
    [(LONG, {}, 5), (LONG, {"may_be_history": False}, 1), (LONG[:2], {}, 1)],
)
async def test_a_refusal_with_another_cause_fails_and_shrinks_nothing(history, fields, most_calls):
    model = server(lambda prompt: prompt.messages[-1].text == "bad", **fields)
    async with open_runtime(Agent(model), storage="memory://") as rt:
        await session(rt).append(history)
        with pytest.raises(ModelError, match="Computer says no") as failure:
            await session(rt).send("bad")
        await session(rt).send("good")
    assert failure.value.kind == "bad_request"
    assert model.refusals <= most_calls
    assert len(model.prompts[-1].messages) == len(history) + 1


async def test_a_question_that_fills_the_context_costs_later_turns_nothing():
    model = server(lambda prompt: size(prompt) > 20_000)
    async with open_runtime(Agent(model), storage="memory://") as rt:
        await session(rt).append(LONG)
        await session(rt).send("x" * 19_990)
        assert len(model.prompts[-1].messages) == 1
        await session(rt).append(LONG)
        await session(rt).send("short")
    assert size(model.prompts[-1]) > 7000


async def test_what_healed_holds_for_one_session_and_one_model_and_lapses():
    small, large = server(lambda prompt: size(prompt) > 3000), server(lambda _: False, name="large")
    memory = SlidingWindow(30)
    async with open_runtime(Agent(small, memory=memory), storage="memory://") as rt:
        for name in ("one", "other"):
            await session(rt, name).append(LONG)
        await session(rt, "one").send("heal")
        assert size(await session(rt, "other").preview("q")) > 7000
        assert size(await session(rt, "one").preview("q")) < 3000
        await session(rt, "one").send("q", agent=Agent(large, memory=memory))
        assert size(large.prompts[-1]) > 7000
        for _ in range(FIT_TURNS):
            await session(rt, "one").send("q")
        await session(rt, "one").append(LONG)
        await session(rt, "one").send("heal again")
    assert small.refusals > 2
