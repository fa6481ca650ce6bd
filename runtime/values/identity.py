"""Who is asking."""

from dataclasses import dataclass

from runtime.errors import InvalidInputError
from runtime.values.keys import SessionKey


class BadIdentityError(InvalidInputError):
    """The host's own code gave a bad identity. Over HTTP that is a 500, and not a 400."""


@dataclass(frozen=True, slots=True)
class Identity:
    """Whom a request comes from, as the `identity` dependency of a `ChatApi` returns it.

    The three parts choose the `runtime.Scope`, so the request can reach only their sessions.
    """

    tenant: str
    user: str
    source: str = "default"

    def __post_init__(self) -> None:
        try:
            SessionKey(self.tenant, self.user, self.source, "any")  # Checks each part.
        except InvalidInputError as error:
            raise BadIdentityError(str(error)) from None
