"""A released process and a new one share a database, which the new one migrates."""

import time

import pytest

from tests.released import dumps, shop

RESUMING = "tests.released.resuming_worker"


def rows(number, status, texts):
    return [[number, status, text] for text in texts]


def answered(number, question):
    return rows(number, "completed", [*shop.tool_round(question), f"Re: {question}"])


def check_both_see(processes, history):
    for process in processes:
        assert process.history("chat") == history


def migrate_under_load(url, old, start_new):
    """Return the new process, and the history that both must now see."""
    # This turn stays open from before the migration until after it.
    old.start("across", "Hold across")
    old.wait_until_held("Hold across")
    old.keep_talking("chat", "old")
    old.wait_for_more_turns(2)
    assert dumps.stored_version(url) == 1

    new = start_new(url)
    # The released process has not stopped talking, and is not told to until later.
    assert dumps.stored_version(url) > 1
    new.keep_talking("chat", "new")
    new.wait_for_more_turns(5)
    old.wait_for_more_turns(5)
    outcomes = old.stop_talking() + new.stop_talking()

    assert [each for each in outcomes if each[2] != f"Re: {each[0]}"] == []
    in_order = sorted((number, question) for question, number, _ in outcomes)
    assert [number for number, _ in in_order] == list(range(1, len(outcomes) + 1))
    old.release("Hold across")
    assert old.result("Hold across") == "One two"
    assert new.history("across") == rows(
        1, "completed", [*shop.tool_round("Hold across"), "One two"]
    )
    calls, usage = 2 * (len(outcomes) + 1), shop.USAGE_OF_A_CALL
    counts = usage.input_tokens, usage.output_tokens, usage.cached_tokens
    assert old.usage() == new.usage() == [calls * each for each in counts]
    return new, [row for each in in_order for row in answered(*each)]


def ask_and_repeat(asker, other, history):
    """The prompt holds all that either has stored, and the other knows the request."""
    number = history[-1][0] + 1
    question, options = f"Order {number}", {"request_id": f"r{number}"}
    assert asker.send("chat", question, options) == [number, f"Re: {question}"]
    history += answered(number, question)
    prompt = asker.last_prompt()
    assert [text for text, _ in prompt] == [text for *_, text in history[:-1]]
    assert all(opaque == shop.OPAQUE for text, opaque in prompt if text == "Looking")
    assert other.send("chat", question, options) == [number, f"Re: {question}"]


def cancel_from_the_other(owner, other, history):
    number = history[-1][0] + 1
    held, queued = f"Hold {number}", f"Order {number + 1}"
    assert owner.start("chat", held) == number
    owner.wait_until_held(held)
    assert other.start("chat", queued) == number + 1
    assert other.cancel("chat", number) == "cancelled"
    with pytest.raises(RuntimeError, match=r"^TurnCancelledError"):
        owner.result(held)
    assert other.result(queued) == f"Re: {queued}"
    history += rows(number, "cancelled", [*shop.tool_round(held), "One"])
    history += answered(number + 1, queued)


def delete_from_the_other(owner, other):
    owner.start("chat", "Hold to the end")
    owner.wait_until_held("Hold to the end")
    assert other.delete("chat") is True
    with pytest.raises(RuntimeError, match=r"^TurnCancelledError"):
        owner.result("Hold to the end")
    check_both_see([owner, other], [])
    # The name is free again, and nothing that was cached comes back.
    assert owner.send("chat", "Order again")[0] == 1
    assert [text for text, _ in owner.last_prompt()] == shop.tool_round("Order again")
    check_both_see([owner, other], answered(1, "Order again"))


@pytest.mark.slow
def test_a_released_process_and_a_new_one_share_a_session_through_the_migration(
    database, released_process, new_process
):
    old = released_process(database)
    new, history = migrate_under_load(database, old, new_process)
    check_both_see([old, new], history)

    both_ways = [(old, new), (new, old)]
    for one, other in both_ways:
        ask_and_repeat(one, other, history)
    for one, other in both_ways:
        cancel_from_the_other(one, other, history)
    check_both_see([old, new], history)
    for one, other in both_ways:
        delete_from_the_other(one, other)

    assert old.close() == 0
    assert new.send("chat", "Order alone")[0] == 2
    assert new.history("chat") == answered(1, "Order again") + answered(2, "Order alone")
    assert new.close() == 0


def hold(process, name):
    process.start(name, f"Hold {name}")
    process.wait_until_held(f"Hold {name}")


@pytest.mark.slow
def test_turns_resume_and_wait_only_once_the_released_process_has_left(
    database, released_process, new_process
):
    old = released_process(database)
    survivor, closed, killed = (new_process(database, RESUMING) for _ in range(3))
    # The old process can read and erase a turn that is open, and one that is queued behind it.
    hold(closed, "open")
    closed.start("open", "Behind")
    assert old.history("open") == [
        *rows(1, "running", shop.tool_round("Hold open")),
        *rows(2, "queued", ["Behind"]),
    ]
    assert old.erase() == 1
    with pytest.raises(RuntimeError, match=r"^TurnCancelledError"):
        closed.result("Hold open")

    hold(closed, "closed")
    hold(killed, "killed")
    assert closed.close() == 0
    killed.kill()
    with pytest.raises(RuntimeError, match=r"^ConflictError.*earlier release"):
        survivor.send("refunds", "Order 1")
    for name in ("closed", "killed"):
        with pytest.raises(RuntimeError, match=r"^ClosedError.*interrupted"):
            survivor.reply(name, 1)

    not_run = "This call was not run."
    histories = {
        "closed": rows(1, "interrupted", [*shop.tool_round("Hold closed"), "One"]),
        "killed": rows(1, "interrupted", shop.tool_round("Hold killed")),
        "refunds": rows(1, "failed", ["Order 1", "Looking", not_run, not_run]),
    }
    for name, history in histories.items():
        assert old.history(name) == survivor.history(name) == history
        assert old.send(name, "Hello") == [2, "Re: Hello"]
    words = ["killed", "Hold", "Looking", "Order 1"]
    assert dumps.words_in(database, words) == words
    assert old.erase() == 3
    # A notice for the killed process names its session, until a later heartbeat clears it.
    deadline = time.monotonic() + 30
    while left := dumps.words_in(database, words):
        assert left == ["killed"]
        assert time.monotonic() < deadline
    assert old.close() == 0

    survivor.wait_until_the_release_has_left()
    closed = new_process(database, RESUMING)
    hold(closed, "resumed")
    closed.start("refunds", "Order 2")
    assert survivor.approve_all("refunds", 1) == 2
    assert survivor.reply("refunds", 1) == "Re: Order 2"
    assert closed.close() == 0
    survivor.release("Hold resumed")
    assert survivor.reply("resumed", 1) == "One two"
    assert survivor.close() == 0
