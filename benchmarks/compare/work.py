"""What is asked and answered. Both sides use this, so each can check what the other sends."""

import random
from functools import cache

# Like a model's tokens, they differ in length, and a few need escapes or more than ASCII.
_TOKENS = (
    *(f" {word}" for word in ("a", "I", "to", "of", "is", "it", "the", "and", "you", "was")),
    *(f" {word}" for word in ("your", "will", "that", "order", "today", "parcel", "refund")),
    *(f" {word}" for word in ("shipped", "address", "delivery", "warehouse", "confirmation")),
    *(",", ".", "ing", "ed", "42", ".\n\n", ' "', "’s"),
)


def question(session, turn):
    return f"Where is my order? {session} {turn}"


@cache
def reply(session, turn, chunks):
    """Give a reply's pieces. Its ends are not white space, which a client may trim."""
    middle = random.Random(f"{session} {turn}").choices(_TOKENS, k=chunks - 2)
    return ["Well", *middle, "."]


def identify(messages, chunks):
    """Give the session and turn of (role, text) pairs, which must be a session's whole history."""
    *history, (_, asked) = messages
    session, turn = map(int, asked.split()[-2:])
    whole = []
    for earlier in range(turn):
        whole.append(("user", question(session, earlier)))
        whole.append(("assistant", "".join(reply(session, earlier, chunks))))
    if history != whole:
        raise ValueError(f"This is not the history of session {session}: {history}")
    return session, turn
