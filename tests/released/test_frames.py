from pathlib import Path

import anyio

from tests.released import frames


def test_a_client_gets_the_statuses_headers_bodies_and_events_that_the_release_sent():
    recorded = (Path(__file__).with_name("v1") / "frames.txt").read_text("utf-8").splitlines()
    current = set(anyio.run(frames.current))
    assert [each for each in recorded if each not in current] == []
