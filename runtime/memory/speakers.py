"""Tell a model who said what.

Only one wire format has a field for a name, many of its servers drop that field, and neighbours of
one role are merged into one message anyway. So the name goes into the text:

    "Dana": The first line,
      and every further one indented.

A name is quoted, and only a label starts at the margin. So neither a name nor a text can pass for
another speaker's line.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from runtime.errors import InvalidInputError
from runtime.validation import mend_surrogates
from runtime.values.messages import PromptMessage, Role

MAX_AUTHOR_LENGTH = 128


def check_author(author: object) -> str | None:
    if author is None:
        return None
    if not (isinstance(author, str) and len(author) <= MAX_AUTHOR_LENGTH and to_author(author)):
        raise InvalidInputError(f"author must be a name of 1 to {MAX_AUTHOR_LENGTH} characters.")
    return to_author(author)


def to_author(name: object) -> str | None:
    """Make the best of any value: a name on one line, with no control characters, or None."""
    if not isinstance(name, str):
        return None
    name = mend_surrogates(name[:MAX_AUTHOR_LENGTH])
    return (
        " ".join("".join(" " if c < " " or "\x7f" <= c <= "\x9f" else c for c in name).split())
        or None
    )


def quote_author(author: str) -> str:
    return json.dumps(" ".join(author.split()), ensure_ascii=False)


def speaker(role: Role, author: str | None) -> str:
    """What begins a line of a digest, of a summary's transcript, or of what was recalled."""
    return f"{role} {quote_author(author)}" if author else role.value


def label_speakers(messages: Sequence[PromptMessage]) -> Sequence[PromptMessage]:
    """Put each author before its text. Messages with none get their role, where that is needed."""
    if not any(message.author for message in messages):
        return messages
    # An unnamed user could otherwise write a named one's label. The model's own replies stay bare
    # unless they are merged with a person's, so that it does not learn to label them.
    has_named_users = any(each.author and each.role is Role.USER for each in messages)
    labelled = list(messages)
    for at, message in enumerate(messages):
        if message.author:
            label = quote_author(message.author)
        elif (message.role is Role.USER and has_named_users) or (
            message.role is Role.ASSISTANT and message.text and _follows_an_author(messages, at)
        ):
            label = message.role.value
        else:
            continue
        lines = "  ".join(message.text.splitlines(keepends=True))
        labelled[at] = replace(message, text=f"{label}: {lines}")
    return labelled


def _follows_an_author(messages: Sequence[PromptMessage], at: int) -> bool:
    return at > 0 and messages[at - 1].role is messages[at].role and bool(messages[at - 1].author)
