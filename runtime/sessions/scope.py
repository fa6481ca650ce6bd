"""The handle of one user's sessions. Every read and write goes through one."""

from runtime.sessions.registry import SessionRegistry
from runtime.sessions.session import Session
from runtime.values.keys import SessionKey, check_part
from runtime.values.messages import SessionInfo
from runtime.values.numbers import check_count
from runtime.values.records import to_datetime

# Past any real list, and within what every database takes as a bound.
_MAX_ROWS = 2**31 - 1


class Scope:
    """A tenant, a user and a source. It can reach no session of another."""

    __slots__ = ("_parts", "_registry")

    def __init__(self, registry: SessionRegistry, tenant: str, user: str, source: str) -> None:
        self._registry = registry
        self._parts = (
            check_part("tenant", tenant),
            check_part("user", user),
            check_part("source", source).lower(),
        )

    def __repr__(self) -> str:
        return f"<Scope {self._parts!r}>"

    def session(self, conversation: str) -> Session:
        """Return a handle. The session itself is made by its first message."""
        return Session(self._registry, SessionKey(*self._parts, conversation))

    async def sessions(self, limit: int | None = None, offset: int = 0) -> list[SessionInfo]:
        """List the sessions, the most recently active first."""
        check_count("limit", limit)
        check_count("offset", offset)
        found = await self._registry.storage.recent_sessions(
            self._parts, limit and min(limit, _MAX_ROWS), min(offset, _MAX_ROWS)
        )
        return [
            SessionInfo(
                each.key,
                each.title,
                each.last_turn,
                to_datetime(each.created_at),
                to_datetime(each.updated_at),
            )
            for each in found
        ]
