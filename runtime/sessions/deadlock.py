"""Refuse a wait that could never end: a turn's own code waiting for a turn of its session."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

from runtime.errors import ConflictError
from runtime.values.keys import SessionKey
from runtime.values.records import Claim

if TYPE_CHECKING:
    from runtime.sessions.registry import SessionRegistry

# The turns that cannot end before the current code does: its own, and those whose tools sent it.
# It holds claims and not turns, since a kept connection has a copy of its first turn's context.
held_up: ContextVar[tuple[Claim, ...]] = ContextVar("held_up", default=())


def check_may_wait(registry: "SessionRegistry", key: SessionKey, number: int | None = None) -> None:
    """`number` is the open turn to wait for, or None for a new one."""
    for claim in held_up.get():
        if (
            (run := registry.runs.get(claim))
            and run.entry.key == key
            and (number is None or number >= run.record.number)
        ):
            raise ConflictError(
                "A tool cannot wait for a turn of its own session, which runs one turn at a time. "
                "Use `start` and do not wait for it, or use another session."
            )
