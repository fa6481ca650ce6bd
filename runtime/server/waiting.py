"""Find out whether a turn is held up by a decision, which can take a day to come."""

from contextlib import suppress

import anyio

from runtime import ClosedError, PendingCall, Runtime, SessionKey, StorageError, Turn, TurnStatus
from runtime.server.streaming import first_of

_FIRST_CHECK = 0.5
_SLOWEST_CHECK = 5.0
_STATUS_INTERVAL = 0.05


async def pending_now(turn: Turn) -> list[PendingCall]:
    """Unlike `Turn.pending`, this does not wait for a turn that has just gone on."""

    async def gone_on() -> list[PendingCall]:
        while turn.status is TurnStatus.WAITING:  # noqa: ASYNC110  Nothing announces a status.
            await anyio.sleep(_STATUS_INTERVAL)
        return []

    return await first_of(turn.pending, gone_on) if turn.status is TurnStatus.WAITING else []


async def until_held_up(runtime: Runtime, key: SessionKey, turn: Turn) -> int:
    """Return the number of a waiting turn, once `turn` is that one or is queued behind it."""
    pause = _FIRST_CHECK
    while turn.status is not TurnStatus.WAITING:
        await anyio.sleep(pause)
        pause = min(2 * pause, _SLOWEST_CHECK)
        if turn.status is TurnStatus.QUEUED:
            # A queued turn can outlast an outage, and its reader hears of a shutdown by itself.
            with suppress(ClosedError, StorageError):
                async for waiting in runtime.waiting_turns(key.tenant, key.user):
                    if waiting.key == key:
                        return waiting.number
    return turn.number
