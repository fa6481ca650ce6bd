"""Each rule of the checker, on records that break only a little."""

from dataclasses import replace
from datetime import UTC, datetime
from math import inf

import pytest

from runtime.values.messages import Message, PromptMessage, Role, ToolCall, TurnStatus
from runtime.values.model import Prompt
from runtime.values.records import Claim, MessageRecord, NoteRecord, TurnRecord
from tests.simulation.checker import check
from tests.simulation.records import (
    LOOK,
    PAY,
    PICK,
    WORK,
    Ack,
    Attempt,
    Deletion,
    Mishap,
    Records,
    Seen,
    ToolRun,
    Verdict,
)

Q1, A1, Q2, A2 = "<chat:q1>", "<id:a1>", "<chat:q2>", "<id:a2>"
ROLES = (Role.USER, Role.ASSISTANT)
DONE = TurnStatus.COMPLETED


def history(*texts, status=DONE):
    at = datetime.now(UTC)
    messages = [
        Message(id="id-", role=ROLES[n % 2], text=t, turn=n // 2 + 1, status=status, created_at=at)
        for n, t in enumerate(texts)
    ]
    return {"chat": messages}


def seen(*texts):
    messages = tuple(PromptMessage(ROLES[n % 2], text) for n, text in enumerate(texts))
    return [Seen("id", Prompt(messages), Q2, whole=True)]


def faults(**changes):
    sound = {
        "histories": history(Q1, A1, Q2, A2),
        "prompts": seen(Q1, A1, Q2),
        "acks": [Ack("chat", 1, 2, Q1, 1, DONE, A1), Ack("chat", 3, 4, Q2, 2, DONE, A2)],
    }
    return " ".join(each.detail for each in check(Records(**sound | changes)))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"prompts": seen(Q1, "<other:a1>", Q2)}, "another session's"),
        ({"prompts": seen(Q1, " ", Q2)}, "is blank"),
        ({"prompts": seen(Q2)}, f"lacks {A1}"),
        ({"prompts": seen(A1, Q1, Q2)}, "out of place"),
        ({"prompts": seen(Q1 + Q1, A1, Q2)}, "no earlier turn gives"),
        ({"histories": history(Q1, A1, Q2, A2, status=TurnStatus.FAILED)}, "no earlier turn"),
        ({"histories": history(Q1, A1, Q2)}, "is not in the history"),
        ({"histories": history(Q1, A1, Q2, A2, Q2)}, "stored 2 times"),
        ({"acks": [Ack("chat", 1, 2, Q2), Ack("chat", 3, 4, Q1)]}, "comes after it"),
        ({"rejected": [Q1]}, "was rejected"),
        ({"deletions": [Deletion("chat", 5, 6)]}, "outlived the deletion"),
        ({"tool_runs": [ToolRun("c1", "<old:j>"), ToolRun("c2", "<old:j>")]}, "ran 2 times"),
        ({"tool_runs": [ToolRun("c1", "<id:j>")]}, "no stored call"),
        ({"histories": history(Q1, status=TurnStatus.RUNNING)}, "still running"),
        ({"with_context": [Q2]}, "does not have the instructions"),
        ({"acks": [Ack("chat", 1, 2, Q1, 1, DONE, A1, ["<id:lost>", A1])]}, "A reader of turn 1"),
        ({"acks": [Ack("chat", 1, 2, Q1, 1, DONE, A1, [])]}, "A reader of turn 1"),
        ({"kills": [Q1] * 4}, "killed 4 processes"),
        ({"adopted": [("A1", "key", 1)], "announced": [("B1", "key", 1)]}, "on_resume was not"),
    ],
)
def test_a_broken_rule_is_named(changes, complaint):
    assert not faults()
    assert complaint in faults(**changes)


def test_a_deletion_excuses_only_what_began_before_it_was_over():
    empty = {"chat": []}
    assert not faults(histories=empty, deletions=[Deletion("chat", 0, inf)])
    found = faults(histories=empty, deletions=[Deletion("chat", 0, 2.5)])
    assert (Q1 in found, Q2 in found) == (False, True)


JOB, ANSWER = "<id:q1.0.0>", "<id:picked>"
DENIED = "This call was denied, so it did not run."
APPROVAL = Verdict("c1", JOB, "approve", began=1, won=True)
DENIAL = APPROVAL._replace(decision="deny")
PAYMENT = ToolRun("c1", JOB, PAY, at=2)


def with_call(tool, result, status=DONE, error=None):
    asked, reply = (replace(each, error=error) for each in history(Q1, A1, status=status)["chat"])
    calls = replace(reply, text="", tool_calls=(ToolCall("c1", tool, JOB),))
    return {"chat": [asked, calls, replace(reply, role=Role.TOOL, text=result, tool_call_id="c1")]}


def complaints(**records):
    return " ".join(each.detail for each in check(Records(**records)))


PAID = {"histories": with_call(PAY, "Paid."), "verdicts": [APPROVAL], "tool_runs": [PAYMENT]}
REFUSED = {"histories": with_call(PAY, DENIED), "verdicts": [DENIAL]}
PICKED = {"histories": with_call(PICK, ANSWER), "verdicts": [APPROVAL._replace(decision=ANSWER)]}
LOOKED = {"tool_runs": [ToolRun("c1", JOB, LOOK)] * 2}
UNHEARD = PAID | {"verdicts": [APPROVAL._replace(won=None)]}


@pytest.mark.parametrize(
    ("sound", "changes", "complaint"),
    [
        (PAID, {"tool_runs": [PAYMENT, PAYMENT]}, "ran 2 times"),
        (PAID, {"verdicts": []}, "before any approval"),
        (PAID, {"verdicts": [APPROVAL._replace(began=3)]}, "before any approval"),
        (PAID, {"verdicts": [APPROVAL._replace(won=False)]}, "before any approval"),
        (PAID, {"verdicts": [APPROVAL._replace(job="<id:q1.0.1>")]}, "before any approval"),
        (UNHEARD, {"verdicts": [APPROVAL._replace(won=None), DENIAL]}, "before any approval"),
        (PAID, {"tool_runs": [PAYMENT._replace(job="<id:q1.0.1>")]}, "the stored arguments"),
        (PAID, {"verdicts": [APPROVAL, DENIAL]}, "both won"),
        (PAID, {"verdicts": [APPROVAL._replace(is_forbidden=True)]}, "the host's to decide"),
        (PAID, {"histories": with_call(PAY, "This call was not run.")}, "said not to have"),
        (PAID, {"with_context": [Q1]}, "with the context None"),
        (PAID, {"tool_runs": [PAYMENT._replace(context=Q2)]}, f"with the context {Q2}"),
        (REFUSED, {"verdicts": [DENIAL._replace(won=False)]}, "a decision that did not win"),
        (REFUSED, {"histories": with_call(PAY, "Paid.")}, "is not its result"),
        (PICKED, {"histories": with_call(PICK, "<id:other>")}, "a decision that did not win"),
        (LOOKED, {"tool_runs": [ToolRun("c1", JOB, LOOK), ToolRun("c2", JOB, LOOK)]}, "2 times"),
    ],
)
def test_a_broken_rule_of_tools_and_decisions_is_named(sound, changes, complaint):
    assert not complaints(**sound)
    assert complaint in complaints(**sound | changes)


def ended(status, error=None):
    return {"chat": [replace(each, error=error) for each in history(Q1, status=status)["chat"]]}


CANCELLED = ended(TurnStatus.CANCELLED)
INTERRUPTED = {"chat": [*CANCELLED["chat"], *history(Q1, A1, Q2, A2)["chat"][2:]]}
EXPIRED = with_call(PAY, "", TurnStatus.CANCELLED, "It was cancelled, as nobody decided on it.")
GIVEN_UP = {
    "histories": ended(TurnStatus.INTERRUPTED, "The turn was given up."),
    "max_attempts": 2,
    "attempts": [Attempt("id", 1, "A1", 1, 3), Attempt("id", 1, "B1", 4, 6)],
    "mishaps": [Mishap("A1", 2, 2), Mishap("B1", 5, 5)],
}


@pytest.mark.parametrize(
    ("sound", "changes"),
    [
        ({"histories": history(Q1, A1)}, {"histories": history(Q1)}),
        ({"histories": history(Q1, A1)}, {"histories": ended(TurnStatus.QUEUED)}),
        ({"histories": ended(TurnStatus.FAILED), "failed": [Q1]}, {"failed": [Q2]}),
        ({"histories": CANCELLED, "cancelled": [Q1]}, {"cancelled": [Q2]}),
        ({"histories": CANCELLED, "cancelled": [("chat", 1)]}, {"cancelled": [("chat", 2)]}),
        ({"histories": INTERRUPTED, "interrupting": [Q2]}, {"interrupting": [Q1]}),
        ({"histories": EXPIRED}, {"verdicts": [APPROVAL]}),
        (
            {"histories": ended(TurnStatus.INTERRUPTED), "not_resumable": [Q1]},
            {"not_resumable": []},
        ),
        (GIVEN_UP, {"histories": ended(TurnStatus.INTERRUPTED)}),
        (GIVEN_UP, {"max_attempts": 3}),
        (GIVEN_UP, {"mishaps": [Mishap("A1", 2, 2), Mishap("A1", 5, 5)]}),
        (GIVEN_UP, {"mishaps": [Mishap("A1", 2, 2), Mishap("B1", 3, 3)]}),
        (GIVEN_UP, {"mishaps": [Mishap("A1", 2, 2), Mishap("B1", 7, 7)]}),
    ],
)
def test_a_turn_that_can_resume_needs_an_answer_or_an_excuse(sound, changes):
    assert not complaints(resumable=[Q1], **sound)
    assert f"{Q1} has no answer" in complaints(resumable=[Q1], **sound | changes)


def test_a_turn_that_resumes_drops_no_call_that_it_could_run():
    def found(tool, keep):
        asked, calls, result = with_call(tool, "The outcome of this call is unknown.")["chat"]
        turn = [asked, calls, *[result] * keep, history(Q1, A1)["chat"][1]]
        return complaints(resumable=[Q1], histories={"chat": turn})

    assert not found(WORK, keep=True)
    assert "without the result of c1" in found(WORK, keep=False)
    assert "without the result of c1" in found(LOOK, keep=True)


@pytest.mark.parametrize(
    "changes",
    [{"claim": None}, {"resume": "app"}, {"options": "{}"}, {"deaths": 1}, {"wake_at": 1}],
)
def test_format_1_must_meet_no_new_state(changes):
    turn = TurnRecord(1, TurnStatus.QUEUED, claim=Claim(1, 1))
    assert not complaints(turns_beside_format_1=[turn])
    assert "would misread" in complaints(turns_beside_format_1=[turn._replace(**changes)])


def test_format_1_must_meet_no_note():
    message = MessageRecord(1, 0, 1, 0, PromptMessage(Role.USER, Q1))
    assert not complaints(rows_beside_format_1=[message])
    assert "cannot read" in complaints(rows_beside_format_1=[NoteRecord(1, 1, 1, 0, "start", {})])
