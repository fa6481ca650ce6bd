import json
import random

import pytest

from runtime.models import reply
from runtime.models.reply import ByteBudget, MalformedError, ToolCallBuffer


def arguments_of(pieces):
    """As a server sends them that repeats the name, and changes the id, in every fragment."""
    calls = ToolCallBuffer(ByteBudget(2**22))
    for number, piece in enumerate(pieces):
        calls.add(0, f"id{number}", "save", piece)
    return [call.arguments for call in calls.finish()[0]]


@pytest.mark.parametrize(
    "pieces",
    [
        ['{"rows": [{}', *[', {"a": 1}'] * 1000, "]}"],
        ['{"code": "', *['\\"}'] * 1000, '"}'],
        ["{broken}", *["{}"] * 1000],
    ],
    ids=["nested", "in a string", "never whole"],
)
def test_arguments_are_not_parsed_again_for_each_fragment(pieces, monkeypatch):
    parsed, parse = [], reply.parse
    monkeypatch.setattr(reply, "parse", lambda text: parsed.append(len(text)) or parse(text))
    assert arguments_of(pieces) == [whole := "".join(pieces)]
    assert sum(parsed) <= len(whole)


def test_the_end_of_a_call_is_found_wherever_its_fragments_are_cut():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices('{}"\\a', k=8))
        whole = json.dumps({text: [{"a": text}, {}]})
        cuts = [0, *sorted(rng.sample(range(1, len(whole)), 12)), None]
        pieces = [whole[cuts[at] : cuts[at + 1]] for at in range(13)]
        assert arguments_of([*pieces, "{}"]) == [whole, "{}"]


def test_a_name_that_comes_in_pieces_cannot_grow_for_ever():
    calls = ToolCallBuffer(ByteBudget(2**22))
    for _ in range(512):
        calls.add(0, "", "a" if not calls else "bc", "")
    with pytest.raises(MalformedError):
        calls.add(0, "", "de", "")
