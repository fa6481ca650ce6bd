"""Who is asking."""

from dataclasses import dataclass

from runtime import InvalidInputError, SessionKey


class BadIdentityError(InvalidInputError):
    """The fault of the host, which makes identities, and not of the one who is asking."""


@dataclass(frozen=True, slots=True)
class Identity:
    """What the host's authentication makes of a request."""

    tenant: str
    user: str
    source: str = "default"

    def __post_init__(self) -> None:
        try:
            SessionKey(self.tenant, self.user, self.source, "any")  # Checks each part.
        except InvalidInputError as error:
            raise BadIdentityError(str(error)) from None
