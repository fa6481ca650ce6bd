"""Turns that outlive a real `kill -9`, on every storage that processes can share."""

from contextlib import suppress

import pytest

from runtime import RestartEvent
from runtime.memory.cleaning import UNKNOWN_OUTCOME
from tests.processes.resume_worker import MAX_ATTEMPTS

pytestmark = pytest.mark.slow

QUESTIONS = "Cancel", "It is 42", "Thanks"
# Each commit of those three turns: its write, and what it stores.
COMMITS = [
    *[("Accept", "a question")] * 3,
    ("AddStep", "the calls"),
    ("AddStep", "start of cancel_order"),
    ("AddStep", "result of cancel_order"),
    ("AddStep", "start of find_order"),
    ("AddStep", "result of find_order"),
    ("RunEnded", "a reply"),
    *[("CountAttempt", "an attempt"), ("RunEnded", "a reply")] * 2,
]


def completed(turns, outcome_of_cancel):
    """The history of the first `turns` of the questions."""
    texts = [
        ["Cancel", "", outcome_of_cancel, "found", "Done"],
        *([question, f"Re: {question}"] for question in QUESTIONS[1:]),
    ]
    return [(n, "completed", text) for n, turn in enumerate(texts[:turns], 1) for text in turn]


def test_after_kill_9_in_a_tool_three_turns_complete_in_order_and_it_ran_once(
    start_process, journal
):
    doomed = start_process(holds=["cancel_order"])
    doomed.start("chat", *QUESTIONS)
    doomed.wait_until_at("cancel_order")
    survivor = start_process()
    doomed.kill()

    assert survivor.wait_for_deliveries(3) == [("chat", 1), ("chat", 2), ("chat", 3)]
    assert survivor.history("chat") == completed(3, UNKNOWN_OUTCOME)
    assert journal.of("chat") == ["cancel_order", "find_order"]
    survivor.close()


def test_after_kill_9_in_a_handlers_step_only_a_repeatable_one_runs_again(start_process, journal):
    doomed = {
        step: start_process(handler=True, holds=[step], adopts=False)
        for step in ("quote", "charge")
    }
    for step, process in doomed.items():
        process.start(step, "Buy")
        process.wait_until_at(step)
    for process in doomed.values():
        process.kill()

    survivor = start_process(handler=True)
    assert survivor.result("quote") == f"Reserved by {doomed['quote'].pid}, charged"
    assert journal.of("quote") == ["reserve", "quote", "quote", "charge"]
    assert survivor.result("charge") == f"Reserved by {doomed['charge'].pid}, perhaps charged"
    assert journal.of("charge") == ["reserve", "quote", "charge"]
    survivor.close()


def talk_until_commit(start_process, name, moment, number):
    # It adopts nothing, so each session is left just as its own process's death left it.
    process = start_process(holds=["Cancel"], adopts=False)
    process.die_at_commit(name, moment, number)
    with suppress(EOFError, ConnectionError):
        process.start(name, *QUESTIONS)
        process.release("Cancel")
        process.result(name, 3)
    return process


def test_a_kill_9_just_before_or_after_any_commit_loses_no_turn_and_repeats_no_side_effect(
    start_process, journal
):
    unharmed = talk_until_commit(start_process, "unharmed", "after", None)
    assert unharmed.commits() == [write for write, _ in COMMITS]
    unharmed.close()

    deaths = {}
    for number in range(1, len(COMMITS) + 1):
        for moment, landed in (("before", number - 1), ("after", number)):
            name = f"{moment}-{number}"
            talk_until_commit(start_process, name, moment, number).wait_until_killed()
            deaths[name] = moment, [stored for _, stored in COMMITS[:landed]]

    survivor = start_process()
    left_open = [
        (name, number + 1)
        for name, (_, stored) in deaths.items()
        for number in range(stored.count("a reply"), stored.count("a question"))
    ]
    assert sorted(survivor.wait_for_deliveries(len(left_open))) == sorted(left_open)

    for name, (moment, stored) in deaths.items():
        outcome, runs = "cancelled", ["cancel_order", "find_order"] if stored else []
        if stored[-1:] == ["start of cancel_order"]:
            # Storage cannot tell these two deaths apart, so the call is never run again.
            outcome, runs = UNKNOWN_OUTCOME, runs if moment == "before" else ["find_order"]
        elif stored[-1:] == ["start of find_order"] and moment == "before":
            runs.append("find_order")  # It had run, but is repeatable.
        assert survivor.history(name) == completed(stored.count("a question"), outcome), name
        assert journal.of(name) == runs, name
    survivor.close()


def test_a_turn_that_kills_its_process_is_given_up_and_its_neighbours_complete(
    start_process, journal
):
    neighbours = "a", "z"
    first = start_process(holds=[*neighbours, "crash"])
    for name in neighbours:
        first.start(name, name)
        first.wait_until_at(name)
    first.start("poison", "Poison", "Queued")
    first.begin("release", "crash")
    first.wait_until_killed()
    for _ in range(MAX_ATTEMPTS - 1):
        start_process(wait=False).wait_until_killed()

    last = start_process()
    with pytest.raises(RuntimeError, match=f"^ClosedError.*given up, after {MAX_ATTEMPTS} att"):
        last.result("poison")
    assert [last.result(name) for name in neighbours] == ["Re: a", "Re: z"]
    last.start("poison", "Later")
    assert [last.result("poison", number) for number in (2, 3)] == ["Re: Queued", "Re: Later"]
    assert last.history("poison")[0] == (1, "interrupted", "Poison")
    assert last.count_of("given_up") == 1
    assert journal.of("poison") == ["crash"] * MAX_ATTEMPTS
    last.close()


def test_a_reader_in_another_process_follows_live_text_through_a_kill_and_a_hand_over(
    start_process, database, server_of
):
    redis = database if database.startswith("redis") else server_of("redis").new_database()
    reader = start_process(redis=redis, resume=False)
    killed = start_process(redis=redis, draft="First")
    killed.start("chat", "Write")
    reader.follow("chat")
    # No draft is ever stored, so it can have come only through Redis.
    assert reader.read_until("First") == ["First"]

    closed = start_process(redis=redis, draft="Second")
    killed.kill()
    assert reader.read_until("Second") == [RestartEvent, "Second"]

    last = start_process(redis=redis, draft="Third")
    closed.close()
    assert reader.read_until("Third") == [RestartEvent, "Third"]

    last.release("draft")
    rest, reply = reader.read_until(None)
    assert (rest, reply.text) == (" and the rest", "Third and the rest")
    assert last.history("chat") == [(1, "completed", "Write"), (1, "completed", reply.text)]
