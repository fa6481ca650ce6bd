from dataclasses import fields

from hypothesis import given
from hypothesis import strategies as st

from runtime.sessions.store import ConversationStore, Tail
from runtime.values.messages import PromptMessage, Role, ToolCall, TurnStatus
from runtime.values.records import PastTurn

# Packing never looks inside a field, so one value stands for every field that may be added.
EXTRAS = st.dictionaries(
    st.sampled_from([each.name for each in fields(PromptMessage)[2:]]),
    st.just((ToolCall("c", "f", "{}"),)),
    max_size=1,
)


def messages(roles):
    return st.builds(
        lambda role, text, extras: PromptMessage(role, text, **extras), roles, st.text(), EXTRAS
    )


TURNS = st.builds(
    PastTurn,
    st.integers(1, 99),
    st.just(TurnStatus.COMPLETED) | st.sampled_from(TurnStatus),
    st.tuples(messages(st.just(Role.USER)), messages(st.just(Role.ASSISTANT)))
    | st.lists(messages(st.sampled_from(Role)), max_size=3).map(tuple),
    st.booleans(),
)


@given(st.lists(TURNS, max_size=8).map(tuple))
def test_an_idle_session_gives_back_every_field_of_its_turns(turns):
    store = ConversationStore()
    store.replace(tail := Tail(1, turns=turns))
    store.pack()
    assert store.snapshot() == tail
