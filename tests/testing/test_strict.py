import pytest

from runtime.testing import prompt_faults
from runtime.values.messages import PromptMessage, Role, ToolCall
from runtime.values.model import Prompt

SYSTEM, USER = PromptMessage(Role.SYSTEM, "s"), PromptMessage(Role.USER, "u")
REPLY = PromptMessage(Role.ASSISTANT, "a")
CALL = PromptMessage(Role.ASSISTANT, "", (ToolCall("c", "f", "{}"),))
BAD_CALL = PromptMessage(Role.ASSISTANT, "", (ToolCall("c", "f", "{"),))
RESULT = PromptMessage(Role.TOOL, "r", tool_call_id="c")


def test_a_sound_prompt_has_no_fault():
    assert prompt_faults(Prompt((SYSTEM, USER, CALL, RESULT, REPLY, USER))) == []


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ((), "no messages"),
        ((USER, SYSTEM), "must be first"),
        ((USER, USER), "second user"),
        ((USER, REPLY, REPLY), "second assistant"),
        ((PromptMessage(Role.USER, " "),), "blank"),
        ((USER, CALL), "no result"),
        ((USER, CALL, USER), "no result"),
        ((USER, CALL, RESULT, RESULT), "no call"),
        ((USER, CALL, RESULT, USER), "straight after"),
        ((USER, PromptMessage(Role.ASSISTANT, "", (ToolCall("c", "a.b", "{}"),)), RESULT), "name"),
        ((USER, BAD_CALL, RESULT), "JSON"),
    ],
)
def test_each_fault_is_named(messages, reason):
    [fault] = prompt_faults(Prompt(messages))
    assert reason in fault
