import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.errors import ModelError
from runtime.models.sse import SseDecoder

BOM = b"\xef\xbb\xbf"


def decode(chunks, max_bytes=10_000):
    decoder = SseDecoder(max_bytes)
    return [event for chunk in chunks for event in decoder.feed(chunk)]


def message(data, id_=""):
    return ("message", data, id_)


@pytest.mark.parametrize(
    ("stream", "events"),
    [
        (b"data: a\ndata:  b\ndata\n\n", [message("a\n b\n")]),
        (b"data:a\r\rdata:b\r\n\r\ndata:c\n\r", [message("a"), message("b"), message("c")]),
        (BOM + b"data: a\n\n" + BOM + b"data: b\n\n", [message("a")]),
        (BOM + BOM + b"data: a\n\n", []),
        (b"event: x\ndata: a\n\ndata: b\n\n", [("x", "a", ""), message("b")]),
        (b"event: x\n\ndata: a\n\n", [message("a")]),
        (b"id: 1\n\ndata: a\n\nid: \0\ndata: b\n\n", [message("a", "1"), message("b", "1")]),
        (b"id: 1\nid\ndata: a\n\n", [message("a")]),
        (b": data: a\nData: b\ndata : c\n\ndata\n\n", [message("")]),
        (b"data: \xff\xe2\x80\xa8\x0b\x0c\x1c\n\n", [message("\ufffd\u2028\x0b\x0c\x1c")]),
        (b"data: a\n\ndata: unfinished\n", [message("a")]),
    ],
)
def test_the_standard_holds_wherever_a_stream_is_split(stream, events):
    for at in range(len(stream)):
        assert decode([stream[:at], stream[at:]]) == events
    assert decode(bytes([byte]) for byte in stream) == events


def test_retry_takes_only_digits():
    decoder = SseDecoder(10_000)
    decoder.feed(b"retry: 900\nretry: 1.5\nretry: -1\nretry\nretry: " + b"9" * 5000 + b"\n")
    assert decoder.retry == 900


def plain_reading(stream):
    events, data, kind, id_ = [], [], "", ""
    for line in re.split("\r\n|\r|\n", stream.decode("utf-8-sig", "replace"))[:-1]:
        name, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if not line:
            if data:
                events.append((kind or "message", "\n".join(data), id_))
            data, kind = [], ""
        elif name == "data":
            data.append(value)
        elif name == "event":
            kind = value
        elif name == "id":
            id_ = value
    return events


PIECES = [b"data: a\n\n", b"data: a\rb\n\n", b"data:", b"event:e", b"id:7", b"\r", b"\n", b"\xc3"]
PIECES += [b"event: e\ndata: a\n\n", b"event: \ndata: \n\n", b"data: a\n\ndata: b\n\n"]
PIECES += [b"data: a\n\ndata: b\n", b"data: a\n\n\n", b"data: a\ndata: b\n\n"]
PIECES += [b"event: e\ndata: a\n\n" * 2 + b"data: b\n\n", b"data: a\n\nevent: e\n"]
PIECES += [b"event: e\n\ndata: a\n\n", b"data: a\n\ndata: b", b"event: e\nevent: f\ndata: a\n\n"]


@given(st.lists(st.sampled_from([*PIECES, b"\xa9", b":", b"", BOM]), max_size=30))
def test_the_short_cut_agrees_with_a_plain_reading(chunks):
    assert decode(chunks) == plain_reading(b"".join(chunks))


@pytest.mark.parametrize("piece", [b"x", b"data\n", b"data: " + b"x" * 100 + b"\n\n"])
def test_an_oversized_event_is_refused(piece):
    with pytest.raises(ModelError, match="more than 100 bytes"):
        decode([b"\n"] + [piece] * 101, max_bytes=100)


def test_the_bound_is_on_an_event_and_not_on_the_stream():
    assert len(decode([b": wait\ndata: a\n\n" * 100], max_bytes=20)) == 100
