"""Each fault is planted in the runtime's own output, and must fail the run."""

from dataclasses import replace

import httpx
import pytest

from runtime import OpenAIChat, Session, StorageError, Turn
from runtime.bench.checks import Checker
from runtime.bench.markers import Marker, read_report, words, write_report
from tests.bench.kit import bench, faults
from tests.server.kit import serve_command

MEMORY = ("--storage", "memory://")


def planter(kind):
    """A function that spoils a list which has an earlier turn, or three pieces, in it."""
    first = []

    def plant(items):
        items = list(items)
        if len(items) < 3:
            return items
        first[:] = first or items
        return {
            "crossed": [items[0], *first[1:2], *items[2:]],
            "lost": [items[0], *items[2:]],
            "out_of_order": [items[1], items[0], *items[2:]],
        }[kind]

    return plant


def plant_in_prompts(monkeypatch, plant):
    render = OpenAIChat.render
    monkeypatch.setattr(
        OpenAIChat,
        "render",
        lambda self, prompt: render(self, replace(prompt, messages=tuple(plant(prompt.messages)))),
    )


def plant_in_history(monkeypatch, plant):
    history = Session.history

    async def spoiled(self):
        return plant(await history(self))

    monkeypatch.setattr(Session, "history", spoiled)


def plant_in_streams(monkeypatch, plant):
    text = Turn.text

    async def spoiled(self):
        head, *rest = "".join([piece async for piece in text(self)]).split(" ")
        yield head
        for word in plant(rest):
            yield f" {word}"

    monkeypatch.setattr(Turn, "text", spoiled)


@pytest.mark.parametrize("kind", ["crossed", "lost", "out_of_order"])
@pytest.mark.parametrize(
    ("place", "where"),
    [(plant_in_prompts, "prompt"), (plant_in_history, "history"), (plant_in_streams, "reply")],
)
def test_a_planted_fault_fails_the_run(kind, place, where, monkeypatch, tmp_path, capsys):
    place(monkeypatch, planter(kind))
    status, result = bench(tmp_path, *MEMORY, sessions=4, turns=2)
    example = result["steps"][0]["checks"]["examples"][0]
    assert status == 1
    assert example.startswith(kind.replace("_", " "))
    assert where in example
    assert "FAILED" in capsys.readouterr().out


def test_failed_turns_are_counted_by_kind_and_are_not_lost(tmp_path):
    # Long enough for the window to be cut, with failed turns on both sides of the cut.
    status, result = bench(tmp_path, *MEMORY, "--faults", 0.4, sessions=4, turns=50)
    (step,) = result["steps"]
    assert (status, faults(result)) == (0, set())
    assert step["errors"]["model_incomplete"] > 0
    assert step["completed"] + sum(step["errors"].values()) == 200
    assert step["checks"]["prompts"] == step["completed"]


@pytest.mark.slow
def test_text_that_a_restart_takes_back_is_no_part_of_the_reply(monkeypatch, tmp_path):
    read_lines = httpx.Response.aiter_lines

    async def after_a_lost_attempt(self):
        for line in ["event: text", 'data: {"text":"Lost"}', "", "event: restart", "data: {}", ""]:
            yield line
        async for line in read_lines(self):
            yield line

    monkeypatch.setattr(httpx.Response, "aiter_lines", after_a_lost_attempt)
    with serve_command(tmp_path, "--key", "ann=acme:ann") as server:
        options = "--url", server.url, "--key", "ann"
        status, result = bench(tmp_path, *options, turns=1, script=[])
    (step,) = result["steps"]
    assert (status, faults(result), step["checks"]["histories"]) == (0, set(), 3)
    assert step["latencies"]["first_token"]["count"] == step["completed"] == 3


def test_a_run_in_which_nothing_completes_fails(tmp_path):
    status, result = bench(tmp_path, *MEMORY, "--faults", 1, turns=1)
    assert (status, faults(result)) == (1, set())


def test_a_history_that_cannot_be_read_fails_the_run(monkeypatch, tmp_path):
    async def broken(self):
        raise StorageError("Gone.")

    monkeypatch.setattr(Session, "history", broken)
    status, result = bench(tmp_path, *MEMORY)
    assert (status, result["steps"][0]["checks"]["unread"]) == (1, 3)


@pytest.mark.parametrize(
    ("turn", "first_place", "is_lost"), [(5, 2, 0), (5, 4, 1), (40, 60, 0), (40, 70, 1)]
)
def test_only_a_long_session_may_forget_and_only_its_oldest_turns(turn, first_place, is_lost):
    checker = Checker(50, 2)
    own = checker.open(0)
    own.asked, own.replies = turn, dict.fromkeys(range(1, turn), 0)
    seen = [Marker(own.token, place) for place in range(first_place, 2 * turn + 1)]
    text = write_report(seen, 0) + "".join(words(own.token, 2))
    checker.reply(own, text, read_report(text))
    assert checker.checks.faults == {"crossed": 0, "lost": is_lost, "out_of_order": 0}


def test_a_real_model_may_garble_a_marker_but_not_know_another_sessions():
    checker = Checker(50, None)
    own, other = checker.open(0), checker.open(0)
    checker.reply(own, f"{Marker('0' * 10, 2)} and {Marker(own.token, 9)}", None)
    assert not checker.checks.examples
    checker.reply(own, f"You said: {Marker(other.token, 2)}", None)
    assert checker.checks.faults["crossed"] == 1


@pytest.mark.parametrize("window", [(), ("--window", 1), ("--window", 14)])
def test_a_healthy_run_with_tool_rounds_passes_with_any_window(window, tmp_path):
    options = "--tool-rounds", 2, "--faults", 0.2, *window
    status, result = bench(tmp_path, *MEMORY, *options, sessions=2, turns=12)
    assert (status, faults(result), result["setup"]["Tool rounds"]) == (0, set(), "2 a turn")


def test_a_tool_round_that_was_not_stored_is_lost(monkeypatch, tmp_path):
    plant_in_history(monkeypatch, lambda messages: [messages[0], *messages[3:]])
    status, result = bench(tmp_path, *MEMORY, "--tool-rounds", 2, turns=1)
    assert (status, faults(result)) == (1, {"lost"})


def test_another_sessions_tool_result_in_a_prompt_is_crossed(monkeypatch, tmp_path):
    def swap(messages):
        foreign = str(Marker("0" * 10, 0))
        return [replace(each, text=foreign) if each.role == "tool" else each for each in messages]

    plant_in_prompts(monkeypatch, swap)
    status, result = bench(tmp_path, *MEMORY, "--tool-rounds", 2, turns=1)
    assert (status, faults(result)) == (1, {"crossed"})


@pytest.mark.parametrize(
    ("rounds", "first_place", "is_lost"), [(0, 10, 0), (0, 12, 1), (1, 14, 0), (1, 16, 1)]
)
def test_a_window_must_hold_every_whole_turn_that_fits(rounds, first_place, is_lost):
    checker = Checker(50, 1, rounds, window=10)
    own = checker.open(0)
    own.asked, own.replies = 9, dict.fromkeys(range(1, 9), 0)
    text = write_report([Marker(own.token, place) for place in range(first_place, 19)], 0)
    checker.reply(own, text, read_report(text))
    assert checker.checks.faults["lost"] == is_lost


def test_a_real_model_may_speak_and_call_tools_as_it_likes():
    checker = Checker(50, None)
    own = checker.open(0)
    own.asked, own.accepted = 1, {1}
    checker.reply(own, "Looking.Found.", None)
    rounds = [("assistant", "Looking."), ("tool", ""), ("tool", ""), ("assistant", "Found.")]
    checker.history(own, [("user", checker.question(own, 1)), *rounds])
    assert not checker.checks.examples
