import anyio
import pytest

from runtime import Agent, Fallback, Limits, ModelError, open_runtime
from runtime.testing import ScriptedModel
from tests.kit import session

pytestmark = pytest.mark.trio


def pair(script, backup="backup"):
    first = ScriptedModel(script, name="first", max_retries=2)
    return first, lambda key: Agent(Fallback([first, ScriptedModel(backup, name="second")]))


@pytest.mark.parametrize("kind", ["unavailable", "timeout", "rate_limit", "quota"])
async def test_the_next_model_answers_at_once_when_one_is_out(kind, autojump_clock):
    _, factory = pair(lambda prompt: ModelError("out", kind=kind, retry_after=60))
    async with open_runtime(factory, storage="memory://") as rt:
        assert [(await session(rt).send("q")).text for _ in range(2)] == ["backup"] * 2
        assert anyio.current_time() == 0


@pytest.mark.parametrize(
    "step", [ModelError("no", kind="auth"), ["shown", ModelError("no", kind="unavailable")]]
)
async def test_there_is_no_fallback_for_a_refusal_or_once_text_was_shown(step, autojump_clock):
    async with open_runtime(pair([step])[1], storage="memory://") as rt:
        with pytest.raises(ModelError, match="no"):
            await session(rt).send("q")


async def test_a_model_that_keeps_failing_is_skipped_and_then_probed(autojump_clock):
    first, factory = pair([*[ModelError("down", kind="unavailable")] * 4, "back", "back"])
    async with open_runtime(factory, storage="memory://") as rt:
        for pause, calls in ((0, 3), (31, 4)):
            await anyio.sleep(pause)
            assert {(await session(rt).send("q")).text for _ in range(6)} == {"backup"}
            assert len(first.prompts) == calls
        await anyio.sleep(31)
        assert {(await session(rt).send("q")).text for _ in range(2)} == {"back"}


async def test_a_skipped_model_is_the_last_resort(autojump_clock):
    down = ModelError("down", kind="unavailable")
    answers = ["backup"] * 3 + [down]
    _, factory = pair([down] * 3 + ["back"], lambda prompt: answers.pop(0))
    async with open_runtime(factory, storage="memory://") as rt:
        assert [(await session(rt).send("q")).text for _ in range(4)] == ["backup"] * 3 + ["back"]


async def test_calls_that_wait_for_a_model_move_on_when_it_is_rate_limited(autojump_clock):
    _, factory = pair(lambda prompt: [1, ModelError("busy", kind="rate_limit", retry_after=100)])
    async with open_runtime(factory, storage="memory://", limits=Limits(max_concurrency=2)) as rt:
        turns = [await session(rt, f"c{number}").start("q") for number in range(8)]
        assert {(await turn.result()).text for turn in turns} == {"backup"}
        assert anyio.current_time() < 3
