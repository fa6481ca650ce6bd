"""Read the turns of a session that have not been replaced."""

from runtime.storage.base import Reader
from runtime.values.records import StoredTurn
from runtime.values.replaced import Replaced

# Reading this many replaced turns and dropping them costs less than one more request.
_SMALL_SPAN = 8


async def read_live(
    reader: Reader, session_id: int, replaced: Replaced, first: int, last: int
) -> list[StoredTurn]:
    """Read from `first` to `last`, which must exist. A long replaced span costs nothing."""
    if not replaced:
        return await reader.turns(session_id, first, last)
    reads: list[tuple[int, int]] = []
    for start, end in replaced.live(first, last):
        if reads and start - reads[-1][1] <= _SMALL_SPAN + 1:
            start = reads.pop()[0]
        reads.append((start, end))
    found: list[StoredTurn] = []
    for start, end in reads:
        if not (page := await reader.turns(session_id, start, end)):
            return []  # The session was deleted, and a part must not pass for it all.
        found += (turn for turn in page if not replaced.by(turn.record.number))
    return found
