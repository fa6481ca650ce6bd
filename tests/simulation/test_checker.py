"""Each rule of the checker, on records that break only a little."""

from datetime import UTC, datetime
from math import inf

import pytest

from runtime.values.messages import Message, PromptMessage, Role, TurnStatus
from runtime.values.model import Prompt
from tests.simulation.checker import check
from tests.simulation.records import Ack, Deletion, Records, Seen, ToolRun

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
