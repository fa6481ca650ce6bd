"""What is asked and answered. Both sides use this, so the model can check every history."""


def question(session, turn):
    return f"Where is my order? {session} {turn}"


def reply(earlier_turns, chunks):
    """The last chunk tells how many earlier turns came with the question."""
    return [" word"] * (chunks - 1) + [f" {earlier_turns}"]


def answer(messages, chunks):
    """Reply to (role, text) pairs, which must be a session's whole history or a lone question."""
    *history, (_, asked) = messages
    session, turn = map(int, asked.split()[-2:])
    whole = []
    for earlier in range(turn if history else 0):
        whole.append(("user", question(session, earlier)))
        whole.append(("assistant", "".join(reply(earlier, chunks))))
    # A client may trim the white space around a message.
    if [(role, text.strip()) for role, text in history] != [(r, t.strip()) for r, t in whole]:
        return [f"This is not the session's history: {history}"]
    return reply(len(history) // 2, chunks)
