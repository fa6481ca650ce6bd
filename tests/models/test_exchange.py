"""Time-outs, on a virtual clock."""

from itertools import cycle

import pytest
import trio

from runtime.errors import ModelError
from tests.models.peers import DONE, HELLO, Canned, ask, delta, event

pytestmark = pytest.mark.trio
FOREVER = 10_000
CALL = {"index": 0, "id": "a", "function": {"name": "f", "arguments": "{"}}
MORE = {"index": 0, "function": {"arguments": " "}}


@pytest.mark.parametrize(
    "filler", [b": wait\n\n", b"\n", delta(role="assistant", content=""), event({"choices": []})]
)
async def test_keep_alives_do_not_put_off_the_first_token(autojump_clock, filler):
    with pytest.raises(ModelError, match="first_token_timeout") as caught:
        await ask(Canned(cycle([filler, 7])))
    assert (caught.value.kind, caught.value.retryable) == ("timeout", True)
    assert trio.current_time() == 120


async def test_a_stall_is_timed_from_the_last_token(autojump_clock):
    steps = [100, delta(content="a"), 0.9, delta(content="b"), *[7, b": wait\n\n"] * 99]
    with pytest.raises(ModelError, match="progress_timeout"):
        await ask(Canned(steps))
    assert 60 <= trio.current_time() - 100.9 <= 61


@pytest.mark.parametrize(
    "step", [delta(content="a"), delta(reasoning_content="a"), delta(tool_calls=[MORE])]
)
async def test_a_reply_that_advances_may_take_any_time(autojump_clock, step):
    steps = [delta(tool_calls=[CALL]), *[0.9, step, 59.9, step] * 9, HELLO]
    assert (await ask(Canned(steps))).message.text.endswith("Hello")


@pytest.mark.parametrize(("ending", "wait"), [(DONE, 0.5), (delta("stop"), 5)])
async def test_a_whole_reply_does_not_wait_long_for_the_body_to_end(autojump_clock, ending, wait):
    completion = await ask(Canned([delta(content="a"), ending, FOREVER]))
    assert (completion.message.text, trio.current_time()) == ("a", wait)


async def test_a_stalled_error_body_leaves_the_status_to_speak(autojump_clock):
    with pytest.raises(ModelError) as caught:
        await ask(Canned([b'{"err', FOREVER], 401))
    assert (caught.value.kind, trio.current_time()) == ("auth", 5)
