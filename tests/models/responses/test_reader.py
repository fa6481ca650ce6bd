import json

import pytest

from runtime import ModelError, OpenAIResponses
from runtime.values.messages import ToolCall, Usage
from runtime.values.model import Prompt
from tests.models.peers import Canned, Collector, ask, event

pytestmark = pytest.mark.trio

MODEL = OpenAIResponses("m", base_url="http://127.0.0.1:1/v1", api_key="", max_tokens=100)
SEALED = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "x"}
OPEN = {**SEALED, "encrypted_content": "", "content": [{"type": "reasoning_text", "text": "Hm."}]}
CALL = {"type": "function_call", "id": "fc", "call_id": "c", "name": "f", "arguments": "{}"}
CUT_CALL = {**CALL, "arguments": '{"a', "status": "incomplete"}


def message(text, **fields):
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "id": "msg", "role": "assistant", "content": content, **fields}


def said(kind, **fields):
    return event({"type": f"response.{kind}", **fields})


def text(piece):
    return said("output_text.delta", delta=piece)


def done(item):
    return said("output_item.done", item=item)


def end(*output, status="completed", **fields):
    return said(status, response={"output": output, **fields})


async def read(*steps, max_bytes=1 << 20):
    sink = Collector(max_bytes)
    completion = await ask(Canned(steps), MODEL, sink)
    assert "".join(sink.pieces) == completion.message.text
    assert "".join(sink.thoughts) == completion.message.reasoning
    return completion


def replayed(completion):
    return json.loads(MODEL.render(Prompt((completion.message,))))["input"]


@pytest.mark.parametrize(
    "steps",
    [
        [text("Hi \ud83d"), text("\ude00"), done(message("Hi 😀")), done(CALL), end()],
        [text("Hi "), done(message("Hi 😀")), done(CALL), end(message("Hi 😀", id="new"), CALL)],
        [text("Hi 😀"), end(message("Hi 😀"), CALL)],
        [text("Hi 😀"), done(CALL), end()],
        [json.dumps({"output": [message("Hi 😀"), CALL], "error": None}).encode()],
    ],
)
async def test_a_reply_is_read_once_whichever_events_hold_it(steps):
    completion = await read(*steps)
    assert completion.message.text == "Hi 😀"
    assert completion.message.tool_calls == (ToolCall("c", "f", "{}"),)
    assert completion.finish_reason == "tool_calls"


async def test_usage_has_cached_and_reasoning_tokens():
    details = {"input_tokens_details": {"cached_tokens": 4}, "output_tokens_details": None}
    usage = {"input_tokens": 9, "output_tokens": 70, **details}
    assert (await read(end(message("Hi"), usage=usage))).usage == Usage(9, 70, 4)


@pytest.mark.parametrize(
    "ending",
    [
        {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}},
        {"usage": {"output_tokens": 100}},  # As llama.cpp ends it.
    ],
)
async def test_the_cap_is_reported_and_a_call_that_it_cut_is_dropped(ending):
    completion = await read(end(message("Hi"), SEALED, CUT_CALL, **ending))
    assert (completion.finish_reason, completion.message.tool_calls) == ("length", ())
    assert replayed(completion) == [{"type": "message", "role": "assistant", "content": "Hi"}]


async def test_each_message_goes_back_with_its_own_text_and_phase():
    items = [message("Wait.", phase="commentary"), message(""), message("42", phase="final_answer")]
    completion = await read(end(*items))
    assert completion.message.text == "Wait.\n\n42"
    sent = [(item["content"], item["phase"]) for item in replayed(completion)]
    assert sent == [("Wait.", "commentary"), ("42", "final_answer")]


async def test_reasoning_is_kept_from_its_done_event_and_its_parts_are_set_apart():
    part, delta = said("reasoning_summary_part.added"), "reasoning_summary_text.delta"
    completion = await read(
        said("output_item.added", item={**SEALED, "encrypted_content": "cut"}),
        *(part, said(delta, delta="One."), part, said(delta, delta="Two.")),
        *(done({**SEALED, "status": "completed", "content": None}), done(CALL), end()),
    )
    assert completion.message.reasoning == "One.\n\nTwo."
    assert replayed(completion) == [SEALED, CALL]


@pytest.mark.parametrize(
    ("output", "ids"),
    [
        ([SEALED, SEALED, message("Hi"), CALL], ["rs", "rs", "msg", "fc"]),
        ([SEALED, message("Hi"), SEALED], ["rs", "msg"]),
        ([{**SEALED, "encrypted_content": None}, CALL], [None]),
        ([SEALED, {"type": "web_search_call", "id": "ws"}, message("Hi")], [None]),
        ([SEALED, message(" "), CALL], [None]),
        ([SEALED, message(""), CALL], [None]),
        ([OPEN, CALL], ["rs", "fc"]),
        ([OPEN, message("Hi")], [None]),
    ],
)
async def test_only_what_a_server_would_take_goes_back(output, ids):
    assert [item.get("id") for item in replayed(await read(end(*output)))] == ids


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (end(status="failed", error={"code": "rate_limit_exceeded"}), "rate_limit"),
        (end(status="failed"), "unavailable"),
        (event({"type": "error", "code": "context_length_exceeded"}), "context_length"),
        (
            end(status="incomplete", incomplete_details={"reason": "content_filter"}),
            "content_filter",
        ),
        (end(SEALED), "incomplete"),
        (text("Hi") + done(message("Hi")), "incomplete"),
        (b'{"status": "queued", "output": []}', "incomplete"),
        (b"data: {oops\n\n", "unavailable"),
        (text(7), "incomplete"),
        (end("item"), "incomplete"),
        (end({**CALL, "name": None}), "incomplete"),
    ],
)
async def test_a_failure_has_its_kind(step, kind):
    with pytest.raises(ModelError) as caught:
        await read(step)
    assert caught.value.kind == kind


@pytest.mark.parametrize(
    "step", [text("x"), done({}), done(SEALED), said("function_call_arguments.delta", delta="x")]
)
async def test_an_endless_stream_is_bounded(step):
    with pytest.raises(ModelError, match="max_reply_bytes"):
        await read(*[step] * 200, max_bytes=100)


async def test_keep_alives_are_progress_only_while_the_model_reasons(autojump_clock):
    waiting = [50, event({"type": "keepalive"})] * 5
    thinking = said("output_item.added", item=SEALED)
    assert await read(thinking, 50, *waiting, done(SEALED), end(SEALED, message("Hi")))
    with pytest.raises(ModelError, match="stalled"):
        await read(thinking, done(SEALED), *waiting, end(SEALED, message("Hi")))
