"""Who is asking."""

from dataclasses import dataclass

from runtime import InvalidInputError, SessionKey


class BadIdentityError(InvalidInputError):
    """The host's `identity` dependency gave a bad result. That is a 500, and not a 400."""


@dataclass(frozen=True, slots=True)
class Identity:
    """Whom a request comes from, as your `identity` dependency returns it.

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
