import pytest

from runtime import InvalidInputError, LlmCall, SessionKey


@pytest.mark.parametrize("part", ["", "x" * 129, "a\nb", "a\x1fb", "\x85", "\ud800", None, 7])
@pytest.mark.parametrize("name", ["tenant", "user", "source", "conversation"])
def test_a_bad_part_of_a_key_is_named(name, part):
    parts = {"tenant": "t", "user": "u", "source": "s", "conversation": "c", name: part}
    with pytest.raises(InvalidInputError, match=name):
        SessionKey(**parts)


def test_only_source_and_conversation_ignore_case():
    assert SessionKey("t", "u", "WEB", "Chat") == SessionKey("t", "u", "web", "chat")
    assert len({SessionKey(t, u, "s", "c") for t in "tT" for u in "uU"}) == 4


def test_an_llm_call_is_two_strings_that_survive_json():
    call = LlmCall("id", 'a "b" \0 订单')
    assert LlmCall.from_json(call.to_json()) == call
    assert LlmCall.__slots__ == ("session_id", "text")
