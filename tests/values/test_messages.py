import pytest

from runtime import InvalidInputError, PromptMessage, Role
from runtime.memory.cleaning import well_formed
from runtime.memory.prompt import arrange
from runtime.model import MessagePart
from runtime.values.messages import fingerprint, is_placeholder

CAT, DOG = (MessagePart("picture", {"of": name, "size": 1}) for name in ("cat", "dog"))


def question(text, *parts):
    return PromptMessage(Role.USER, text, parts=parts)


def test_a_plain_question_has_the_fingerprint_that_format_1_stored():
    assert fingerprint(question("Where is 42? 😀")).hex() == "157834aa4a2e4b6ef3baadcb9b77a78f"


def test_parts_change_a_fingerprint_and_the_order_of_their_fields_does_not():
    lookalike = '["q", {"of": "cat", "size": 1, "type": "picture"}]'
    different = [("q",), ("q", CAT), ("q", DOG), ("q", CAT, DOG), ("q", DOG, CAT), (lookalike,)]
    assert len({fingerprint(question(*each)) for each in different}) == len(different)
    reordered = MessagePart("picture", {"size": 1, "of": "cat"})
    assert fingerprint(question("q", reordered)) == fingerprint(question("q", CAT))


def test_a_message_with_only_a_part_is_not_empty():
    assert well_formed([question(" "), question("", CAT)]) == [question("", CAT)]
    assert is_placeholder(PromptMessage(Role.ASSISTANT, " "))
    assert not is_placeholder(PromptMessage(Role.ASSISTANT, " ", parts=(CAT,)))


def test_neighbours_of_one_role_keep_all_their_parts_when_they_merge():
    merged = arrange([], [question("a", CAT), question("", DOG), question("b")])
    assert merged == (question("a\n\nb", CAT, DOG),)


@pytest.mark.parametrize("arguments", [("tool_call", {}), (None, {}), ("picture", {"type": "png"})])
def test_a_part_that_would_be_read_back_as_something_else_is_refused(arguments):
    with pytest.raises(InvalidInputError, match="type"):
        MessagePart(*arguments)
