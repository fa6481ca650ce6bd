"""What names a session, and when two names are the same."""

import re
from dataclasses import dataclass

from runtime.errors import InvalidInputError

MAX_PART_LENGTH = 128
_FORBIDDEN = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
# `str.lower` turns this one letter into two characters. We count them as one, so that a key of
# the greatest length is still valid once it is in lower case.
_DOTTED_I = "\u0130".lower()


def check_part(name: str, value: str) -> str:
    """Return `value` if it can be part of a key."""
    if type(value) is str and 0 < len(value) <= MAX_PART_LENGTH and value.isprintable():
        return value
    if not isinstance(value, str):
        raise InvalidInputError(f"{name} must be a str, not {type(value).__name__}.")
    if not value:
        raise InvalidInputError(f"{name} is empty. Give it at least one character.")
    if len(value) - value.count(_DOTTED_I) > MAX_PART_LENGTH:
        raise InvalidInputError(
            f"{name} has {len(value)} characters. Shorten it to {MAX_PART_LENGTH} or fewer."
        )
    if found := _FORBIDDEN.search(value):
        raise InvalidInputError(
            f"{name} contains U+{ord(found[0]):04X}. Remove control characters and lone surrogates."
        )
    return value


@dataclass(frozen=True, slots=True, order=True)
class SessionKey:
    """The whole name of a session. `source` and `conversation` are kept in lower case."""

    tenant: str
    user: str
    source: str
    conversation: str

    def __post_init__(self) -> None:
        check_part("tenant", self.tenant)
        check_part("user", self.user)
        for name in ("source", "conversation"):
            object.__setattr__(self, name, check_part(name, getattr(self, name)).lower())
