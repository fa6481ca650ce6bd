import json
from contextlib import suppress
from itertools import chain, repeat

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.errors import ModelError
from runtime.models import OpenAIChat
from runtime.values.messages import Usage
from runtime.values.model import Prompt
from tests.models.peers import DONE, HELLO, MODEL, Canned, Collector, ask, delta, event

BROKEN = ModelError("broke", kind="incomplete")


def read(steps, sink=None):
    return anyio.run(ask, Canned(steps), MODEL, sink)


def failure(steps, sink=None):
    with pytest.raises(ModelError) as caught:
        read(steps, sink)
    return caught.value.kind, caught.value.retryable


def call(name=None, arguments=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def test_a_surrogate_pair_is_joined_across_deltas():
    sink = Collector()
    read([*(delta(content=half) for half in ("a\ud83d", "\ude00", "\ud83d")), DONE], sink)
    assert sink.pieces == ["a", "😀", "\ufffd"]


def test_a_plain_json_answer_works_wherever_it_is_split():
    calls = [{"function": {"name": "f", "arguments": {"a": 1}}}] * 2
    answer = {
        "choices": [{"message": {"content": "hé", "reasoning": "hm", "tool_calls": calls}}],
        "usage": {"prompt_tokens": 3, "completion_tokens": 2, "prompt_cache_hit_tokens": 1},
    }
    body = b"\xef\xbb\xbf" + json.dumps(answer, ensure_ascii=False).encode()
    for at in range(len(body)):
        completion = read([b"\n\n", body[:at], body[at:]])
        message = completion.message
        assert (message.text, message.reasoning, completion.usage) == ("hé", "hm", Usage(3, 2, 1))
        assert [call.arguments for call in message.tool_calls] == ['{"a":1}'] * 2


@given(st.lists(st.text(st.sampled_from('a é"\\\n:}😀'), max_size=4)), st.booleans())
def test_events_that_differ_only_in_their_text_give_that_text(pieces, is_escaped):
    sink = Collector()
    chunks = [{"choices": [{"delta": {"content": piece}}]} for piece in ["a", *pieces]]
    lines = [f"data: {json.dumps(each, ensure_ascii=is_escaped)}\n\n" for each in chunks]
    read(["".join(lines).encode(), DONE], sink)
    assert sink.pieces == ["a", *filter(None, pieces)]


def test_content_may_come_in_parts():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
    message = read([delta(content=[thought, {"type": "text", "text": "4"}]), DONE]).message
    assert (message.text, message.reasoning, message.opaque) == ("4", "hm", None)


def test_a_connection_may_break_once_the_reply_is_whole():
    assert read([delta("stop", content="a"), BROKEN]).message.text == "a"
    assert failure([delta(content="a"), BROKEN]) == ("incomplete", True)


@pytest.mark.parametrize(
    "fault",
    [
        event({"error": {"code": 500}}),
        event({"object": "error", "message": "oom"}),
        b"event: error\ndata: oom\n\n",
        b'data: {"choices": [\n\n',
        delta("insufficient_system_resource"),
    ],
)
def test_an_error_counts_even_after_a_finish_reason(fault):
    assert failure([delta("stop", content="a"), fault, DONE]) == ("unavailable", True)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([call("f", "{}"), call("f", "{}"), call("g", "")], ["f{}", "f{}", "g{}"]),
        ([call("f", "{}", id="a", index=0), call("f", "{}", id="a", index=1)], ["f{}", "f{}"]),
        ([call("f", "{", id="a", index=0), call("f", "}", id="b", index=0)], ["f{}"]),
        ([call("f", index=0), call("g", "{}", index=0)], ["fg{}"]),
        ([call("f", '{"a":"\ud83d'), call(None, '\ude00"}')], ['f{"a":"😀"}']),
        (
            [call("f", "{", index=0), call("g", "{}", index=1), call(None, "}", index=0)],
            ["f{}", "g{}"],
        ),
        ([call("f", "{oops")], ["f{oops"]),
    ],
)
def test_fragments_become_calls_with_ids_of_their_own(steps, expected):
    calls = read([*steps, delta("tool_calls")]).message.tool_calls
    assert [call.name + call.arguments for call in calls] == expected
    assert len({call.id for call in calls} - {""}) == len(calls)


@pytest.mark.parametrize("half", ["", '{"a":'])
def test_the_output_cap_lets_no_half_call_out(half):
    cut = [call("g", half, index=1), delta("length"), DONE]
    assert failure(cut) == ("incomplete", False)
    assert [c.name for c in read([call("f", "{}", index=0), *cut]).message.tool_calls] == ["f"]


def test_done_in_the_middle_of_a_call_is_incomplete():
    assert failure([delta(content="a"), call("f", '{"a":'), DONE]) == ("incomplete", True)


def test_reasoning_and_signatures_go_back_only_to_their_author():
    signature = {"google": {"thought_signature": "abc"}}
    steps = [delta(reasoning_content="hm"), call("f", "{}", extra_content=signature), DONE]
    prompt = Prompt((read(steps).message,))
    [own] = json.loads(MODEL.render(prompt))["messages"]
    assert (own["reasoning_content"], own["tool_calls"][0]["extra_content"]) == ("hm", signature)
    for other in (OpenAIChat("m"), OpenAIChat("n", base_url=MODEL.base_url)):
        assert "_content" not in other.render(prompt)


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        (b"", delta(content="é")),
        (b"", delta(reasoning="a")),
        (call("f"), call(None, "a")),
        (b"{", b" " * 999),
        (b"data: ", b"a" * 999),
    ],
)
def test_an_endless_reply_is_cut_off(start, piece):
    assert failure(chain([start], repeat(piece)), Collector(100)) == ("incomplete", False)


@pytest.mark.parametrize("error", [TypeError(), TimeoutError(), BROKEN])
def test_what_the_sink_raises_passes_through(error):
    def refuse(piece):
        raise error

    sink = Collector()
    sink.text = refuse
    with pytest.raises(type(error)) as caught:
        read([HELLO], sink)
    assert caught.value is error


JUNK = st.sampled_from([None, True, 0, -1, 1e999, "", "x", "\ud800", [], [1], [[]], {}, {"a": 1}])


def shaped(**fields):
    return JUNK | st.fixed_dictionaries({}, optional=fields)


def listed(item):
    return JUNK | st.lists(item, min_size=1, max_size=2)


CALLS = shaped(index=JUNK, id=JUNK, extra_content=JUNK, function=shaped(name=JUNK, arguments=JUNK))
PARTS = shaped(type=st.just("thinking"), thinking=JUNK, text=JUNK)
DELTAS = shaped(content=listed(PARTS), reasoning=JUNK, refusal=JUNK, tool_calls=listed(CALLS))
CHOICES = shaped(delta=DELTAS, message=DELTAS, finish_reason=JUNK)
CHUNKS = st.one_of(
    shaped(choices=listed(CHOICES), usage=shaped(prompt_tokens=JUNK, prompt_tokens_details=JUNK)),
    shaped(error=shaped(code=JUNK, message=JUNK, details=JUNK)),
    CALLS.map(lambda call: {"choices": [{"delta": {"tool_calls": [call]}}]}),
    DELTAS.map(lambda delta: {"choices": [{"delta": delta}]}),
)


@given(st.lists(CHUNKS, min_size=1, max_size=2))
def test_a_malformed_answer_raises_nothing_but_a_model_error(chunks):
    for steps in ([*map(event, chunks), HELLO], [json.dumps(chunks[0]).encode()]):
        with suppress(ModelError):
            MODEL.render(Prompt((read(steps).message,))).encode()
