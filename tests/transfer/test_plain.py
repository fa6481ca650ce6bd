import json

import pytest

from runtime import ConflictError
from runtime.storage.in_memory import MemoryStorage
from runtime.transfer.documents import BadLineError
from runtime.transfer.plain import Destination
from tests.kit import dialogue
from tests.transfer.kit import SAVED_AS, dump, jsonl, load, parse

ONE = [{"role": "user", "content": "你好\u2028there"}, {"role": "assistant", "content": "Hi"}]
TWO = dialogue(2)
NAMED = Destination(conversation="old")


def pretty(value):
    return json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n"


def read(data, to=None):
    return {
        each.key.conversation: [
            {"role": message.content.role, "content": message.content.text}
            for message in each.messages
        ]
        for each in parse(data, to)
    }


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_every_form_of_one_conversation_reads_the_same(save):
    wrapped = {"model": "m", "messages": ONE}
    for data in (pretty(ONE), pretty(wrapped), jsonl([ONE]), jsonl([wrapped]), jsonl(ONE)):
        assert read(save(data), NAMED) == {"old": ONE}


def test_a_conversation_keeps_its_name_in_every_form_and_order():
    found = read(jsonl([ONE, TWO]))
    assert list(found.values()) == [ONE, TWO]
    wrapped = [{"messages": TWO}, {"messages": ONE}]
    for data in (jsonl(wrapped), pretty(wrapped), pretty([TWO, ONE]), pretty(ONE) + pretty(TWO)):
        assert read(data) == found
    assert read(jsonl([TWO])).keys() < found.keys()


def test_messages_that_name_their_conversations_are_not_mixed():
    rows = [ONE[0] | {"session_id": 0}, *(m | {"session_id": "B"} for m in TWO)]
    assert read(jsonl([*rows, ONE[1] | {"session_id": 0}])) == {"0": ONE, "b": TWO}


@pytest.mark.anyio
async def test_a_list_that_grew_adds_its_end_and_one_that_differs_is_refused():
    storage = MemoryStorage()
    results = [await load(storage, jsonl(dialogue(3)[:n]), NAMED) for n in (3, 3, 6, 2)]
    assert results == [["new"], ["unchanged"], ["updated"], ["unchanged"]]
    with pytest.raises(ConflictError, match="message 1 differs"):
        await load(storage, jsonl(ONE), NAMED)
    assert (await dump(storage)).count(b'"role"') == 6


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "line 1: The file is empty"),
        (b"\n" + jsonl([*ONE, {"role": "robot", "content": ""}]), "line 4: role"),
        (jsonl([ONE, [ONE[0], {"role": "user"}]]), "line 2: message 2: It has no content"),
        (pretty(ONE).replace(b'"Hi"', b"Hi"), "line 8: It is not JSON"),
        (jsonl([{"messages": "Hi"}]), "line 1: messages must be a list"),
        (jsonl([{"type": "session"}]), "line 1: .*first line is missing"),
    ],
)
def test_a_bad_line_is_named(data, message):
    with pytest.raises(BadLineError, match=message):
        read(data)
