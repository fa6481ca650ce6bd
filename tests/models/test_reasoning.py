"""Thoughts in tags, and thinking in silence."""

from itertools import chain, cycle, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import Agent, AnthropicMessages, ModelError, OpenAIChat, OpenAIResponses, open_runtime
from runtime.models.think_tags import ThinkTags
from runtime.testing import ScriptedServer
from tests.kit import session
from tests.models.peers import Canned, ask, event

CASES = [
    ("\n<think>\na < b</thin</think>\n\nYes <think>", "a < b</thin", "Yes <think>"),
    ("<think>\n\n</think>\n\nYes", "", "Yes"),
    ("<think>cut</thi", "cut</thi", ""),
    ("Use <think>a</think>", "", "Use <think>a</think>"),
    (" <thinker>", "", " <thinker>"),
    ("<thi", "", "<thi"),
]


@given(st.sampled_from(CASES), st.sets(st.integers(0, 45)))
def test_tags_are_found_wherever_the_text_is_split(case, cuts):
    content, *expected = case
    tags, edges = ThinkTags(), [0, *sorted(cuts), None]
    parts = [tags.split(content[start:end]) for start, end in pairwise(edges)]
    assert ["".join(each) for each in zip(*parts, tags.release(), strict=True)] == expected


@pytest.mark.anyio
@pytest.mark.parametrize("kind", [OpenAIChat, AnthropicMessages, OpenAIResponses])
async def test_thoughts_in_tags_are_reasoning_and_never_go_back(kind):
    script = [["<thi", "nk>Hm", "m.</th", "ink>", "\n", "Gate", " 9."], ["<", "t"]]
    async with ScriptedServer(script, strict=True) as server:
        agent = Agent(kind("m", base_url=server.base_url))
        async with open_runtime(agent, storage="memory://") as rt:
            turn = await session(rt).start("q")
            assert "".join([piece async for piece in turn.text()]) == "Gate 9."
            assert (await session(rt).send("next")).text == "<t"
            reply = (await session(rt).history())[1]
    assert (reply.text, reply.reasoning) == ("Gate 9.", "Hmm.")
    assert "Hmm" not in repr(server.prompts[1])


def block(index, **fields):
    return event({"type": "content_block_start", "index": index, "content_block": fields})


@pytest.mark.trio
async def test_pings_are_progress_only_inside_a_thinking_block_and_not_for_ever(autojump_clock):
    model = AnthropicMessages("m")
    thinking, pings = block(0, type="thinking"), [50, event({"type": "ping"})] * 5
    stop = event({"type": "content_block_stop", "index": 0})
    end = [block(1, type="text", text="Hi"), event({"type": "message_stop"})]
    assert (await ask(Canned([thinking, *pings, stop, *end]), model)).message.text == "Hi"
    for steps in ([thinking, stop, *pings, *end], chain([thinking], cycle(pings))):
        with pytest.raises(ModelError, match="stalled"):
            await ask(Canned(steps), model)
