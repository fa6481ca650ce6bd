"""A refund waits for approval while real processes come and go."""

from contextlib import suppress

import pytest

from runtime.memory.cleaning import UNKNOWN_OUTCOME

pytestmark = pytest.mark.slow


def refunded(outcome="refunded"):
    return [(1, "completed", text) for text in ("Refund", "", outcome, "Done")]


@pytest.mark.parametrize("resume", [True, False], ids=["resume", "no_resume"])
def test_a_refund_waits_while_every_process_is_restarted_and_another_approves_it(
    resume, start_process, journal
):
    killed, closed = start_process(resume=resume), start_process(resume=resume)
    owners = {"killed": killed, "closed": closed}
    calls = {}
    for name, process in owners.items():
        process.start(name, "Refund")
        [calls[name]] = process.pending(name)
    closed.start("closed", "Thanks")
    killed.kill()
    closed.close()

    approver, other = start_process(resume=resume), start_process(resume=resume)
    assert approver.waiting() == calls
    for name, owner in owners.items():
        assert journal.of(name) == []
        approver.decide("approve", name, calls[name])
        other.decide("approve", name, calls[name])
        assert other.result(name) == "Done"
        assert journal.of(name) == [owner.pid]  # The amount that the first process's model gave.
        assert other.history(name)[:4] == refunded()
    assert other.result("closed", 2) == "Re: Thanks"
    assert approver.waiting() == {}


def test_of_opposite_decisions_that_two_processes_make_at_once_one_wins(start_process, journal):
    deciders = {"approve": start_process(), "deny": start_process()}
    owner = start_process()
    for name in "abcdef":
        owner.start(name, "Refund")
        [call_id] = owner.pending(name)
        for decision, process in deciders.items():
            process.begin("decide", decision, name, call_id)
        refusals = {}
        for decision, process in deciders.items():
            try:
                process.read_answer()
            except RuntimeError as error:
                refusals[decision] = str(error)
        [(loser, refusal)] = refusals.items()
        assert refusal.startswith("ConflictError")
        assert owner.result(name) == "Done"
        assert journal.of(name) == ([owner.pid] if loser == "deny" else [])
        deciders = dict(reversed(deciders.items()))


def test_a_kill_9_of_the_approving_process_never_runs_the_refund_twice(start_process, journal):
    # The approver commits the decision, the call's start, its result and the reply.
    deaths = {
        ("before", 1): (1, "refunded"),
        ("after", 1): (1, "refunded"),
        ("before", 2): (1, "refunded"),
        ("after", 2): (0, UNKNOWN_OUTCOME),
        ("before", 3): (1, UNKNOWN_OUTCOME),
        ("after", 3): (1, "refunded"),
        ("before", 4): (1, "refunded"),
    }
    owner, calls = start_process(adopts=False), {}
    for moment, number in deaths:
        name = f"{moment}-{number}"
        owner.start(name, "Refund")
        [calls[name]] = owner.pending(name)
        approver = start_process(adopts=False)
        approver.die_at_commit(name, moment, number)
        with suppress(EOFError, ConnectionError):
            approver.decide("approve", name, calls[name])
        approver.wait_until_killed()
    owner.close()

    survivor = start_process()
    survivor.wait_for_deliveries(len(deaths) - 1)
    assert survivor.waiting() == {"before-1": calls["before-1"]}
    for (moment, number), (runs, outcome) in deaths.items():
        name = f"{moment}-{number}"
        survivor.decide("approve", name, calls[name])  # Whoever heard no answer decides again.
        assert survivor.result(name) == "Done"
        assert survivor.history(name) == refunded(outcome), name
        assert journal.of(name) == [owner.pid] * runs, name
