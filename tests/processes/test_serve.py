"""tests/server has this on SQLite."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests import databases
from tests.server.kit import CHAT, parse_events, serve_command, text_of
from tests.server.test_serve import EVENTS, held_provider, read_until


@pytest.mark.parametrize("kind", databases.KINDS)
def test_a_stream_begun_on_one_worker_is_resumed_on_a_second_and_cancelled_on_a_third(
    server_of, kind, tmp_path
):
    storage = "--storage", server_of(kind).new_database()
    with held_provider() as (options, _), ExitStack() as stack:
        commands = [serve_command(tmp_path, *options, *storage) for _ in range(3)]
        with ThreadPoolExecutor(3) as threads:
            first, second, third = (e.http for e in threads.map(stack.enter_context, commands))

        first.post(f"{CHAT}/turns", json={"text": "Hi"})
        with first.stream("GET", EVENTS) as stream:
            begun = parse_events(read_until(stream.iter_text(), ' two","attempt":1}\n\n'))[:1]
        with second.stream("GET", EVENTS, headers={"Last-Event-ID": begun[0].id}) as stream:
            assert third.post(f"{CHAT}/turns/1/cancel").json()["status"] == "cancelled"
            rest = parse_events(stream.read().decode())
        stored = third.get(f"{CHAT}/messages").json()["messages"][-1]["text"]
    assert (text_of(begun), text_of(rest), stored) == ("One", " two", "One two")
    assert rest[-1].data["status"] == "cancelled"
