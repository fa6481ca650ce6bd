"""Redis in front of MySQL, between the workers of one `serve`."""

from contextlib import ExitStack

from tests.server.kit import CHAT, parse_events, serve_command, text_of
from tests.server.test_serve import EVENTS, held_provider, read_until


def test_every_worker_gives_a_reply_as_it_is_written(server_of, tmp_path):
    mysql, redis = (server_of(kind).new_database() for kind in ("mysql", "redis"))
    urls = "--storage", mysql, "--redis", redis
    with held_provider() as (options, go_on), ExitStack() as stack:
        workers, other = (
            stack.enter_context(serve_command(tmp_path, *options, *urls, "--workers", count))
            for count in "21"
        )
        # Whichever worker takes a stream, the turn is another process's.
        other.http.post(f"{CHAT}/turns", json={"text": "Hi"})
        streams = [
            stack.enter_context(workers.http.stream("GET", EVENTS)).iter_text() for _ in range(4)
        ]
        begun = [read_until(chunks, ' two","attempt":1}\n\n') for chunks in streams]
        workers.http.post(f"{CHAT}/turns", json={"text": "Again"})
        go_on()
        for text, chunks in zip(begun, streams, strict=True):
            assert text_of(parse_events(text + "".join(chunks))) == "One two three"
        second = parse_events(other.http.get(f"{CHAT}/turns/2/events").text)
        assert (text_of(second), second[-1].data["status"]) == ("One two three", "completed")
    for server in (workers, other):
        assert server.process.returncode == 0
        assert "Traceback" not in server.log.read_text()
