"""Who is asking."""

from dataclasses import dataclass

from runtime import SessionKey


@dataclass(frozen=True, slots=True)
class Identity:
    """What the host's authentication makes of a request."""

    tenant: str
    user: str
    source: str = "default"

    def __post_init__(self) -> None:
        SessionKey(self.tenant, self.user, self.source, "any")  # Checks each part.
