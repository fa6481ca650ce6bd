"""Copy a conversation into a new session.

The copy is read a page at a time, and stored by one write, so it appears whole or not at all. It
has only the turns that are live and have ended, numbered from 1.
"""

from bisect import bisect_right
from collections.abc import Sequence

from runtime.errors import InvalidInputError, NotFoundError
from runtime.memory.effects import Effects
from runtime.sessions.replacing import with_effects
from runtime.sessions.services import Services
from runtime.storage.base import damaged
from runtime.storage.live_turns import read_live
from runtime.storage.restore import Fork, name_is_taken, size_of_turns
from runtime.storage.session_writes import Delete
from runtime.values.keys import SessionKey
from runtime.values.messages import NO_USAGE, TurnStatus
from runtime.values.records import Marks, NoteRecord, SessionRecord, StoredTurn, Summary, now

_PAGE = 500
_ORIGIN_DELETED = "The session was deleted while it was being forked."


async def fork(services: Services, origin: SessionKey, key: SessionKey, before: int | None) -> None:
    reader, limit = services.reader(origin), services.limits.max_fork_bytes
    if (session := await reader.session(origin)) is None:
        raise NotFoundError("There is no such session. Send a message before forking it.")
    if await reader.session(key) is not None:
        raise name_is_taken(key)
    last = session.last_turn if before is None else min(before - 1, session.last_turn)
    marks = await reader.marks(session.id)

    turns: list[StoredTurn] = []
    # The number that each of `turns` has in the origin.
    numbers: list[int] = []
    blob_sizes: dict[str, int] = {}
    size, needs_format_2 = 0, False
    for first in range(1, last + 1, _PAGE):
        end = min(first + _PAGE - 1, last)
        for turn in await read_live(reader, session.id, session.replaced, first, end):
            if turn.record.status.is_open:
                continue
            numbers.append(turn.record.number)
            turns.append(_copy_of(turn, numbers))
            size += size_of_turns([turn])
            needs_format_2 |= turn.record.status is TurnStatus.MERGED
            needs_format_2 |= any(isinstance(r, NoteRecord) or r.content.parts for r in turn.rows)
            for ref in (ref for row in turn.messages for ref in row.content.attachments):
                size += 0 if ref.id in blob_sizes else ref.size
                blob_sizes[ref.id] = ref.size
        if size > limit:
            raise InvalidInputError(
                f"The fork would hold more than {limit} bytes. "
                "Fork it before an earlier turn, or raise Limits.max_fork_bytes."
            )
    turns = [_with_merge_renumbered(turn, numbers) for turn in turns]
    found = {blob_id: await reader.blob(session.id, blob_id) for blob_id in blob_sizes}
    effects = await _inherited_effects(services, session, marks, last)

    current = await reader.session(origin)
    if current is None or current.id != session.id:
        raise NotFoundError(_ORIGIN_DELETED)
    if len(blobs := {name: data for name, data in found.items() if data}) < len(found):
        raise damaged(origin, "one of its attachments is missing")
    if needs_format_2 or effects:
        services.peers.check_format_2("This session cannot be forked")
    if turns:
        # A later summary may be of other turns than the ones that were read.
        marks = _marks_for(marks, numbers) if current.replaced == session.replaced else Marks()
        marks = marks._replace(effects=effects)
        await services.submit(Fork(key, turns, session.title, marks, now(), size, blobs)).wait()
        # An erasure that ended before this commit could not find the copy.
        current = await reader.session(origin)
        if current is None or current.id != session.id:
            await services.submit(Delete(key)).wait()
            raise NotFoundError(_ORIGIN_DELETED)


def _copy_of(turn: StoredTurn, numbers: Sequence[int]) -> StoredTurn:
    """The turn as the last of `numbers`, without its usage and its request's id."""
    record, rows = turn
    number = len(numbers)
    if fit := record.fit:
        fit = fit._replace(
            turn=bisect_right(numbers, fit.turn),
            skip_through=bisect_right(numbers, fit.skip_through),
        )
    if number != record.number:
        rows = tuple(row._replace(turn=number) for row in rows)
    record = record._replace(
        number=number, request_id=None, usage=NO_USAGE, replaces=None, fit=fit, adopter=None
    )
    return StoredTurn(record, rows)


def _with_merge_renumbered(turn: StoredTurn, numbers: Sequence[int]) -> StoredTurn:
    """If the turn that answers for it is left behind, it is cancelled. Prompts still get it."""
    if (later := turn.record.merged_into) is None:
        return turn
    if numbers[(number := bisect_right(numbers, later)) - 1] == later:
        return turn._replace(record=turn.record._replace(merged_into=number))
    return turn._replace(record=turn.record._replace(status=TurnStatus.CANCELLED, merged_into=None))


def _marks_for(marks: Marks, numbers: Sequence[int]) -> Marks:
    """Keep what covers only turns that were copied. The last of those can still change."""

    def renumber(summary: Summary | None) -> Summary | None:
        if summary is None or not numbers[0] <= summary.through < numbers[-1]:
            return None
        return summary._replace(through=bisect_right(numbers, summary.through))

    in_use, latest = renumber(marks.in_use), renumber(marks.latest)
    if marks.cut >= numbers[-1] or (marks.in_use and not in_use):
        return Marks(latest=latest or in_use)
    return Marks(bisect_right(numbers, marks.cut), in_use, latest or in_use)


async def _inherited_effects(
    services: Services, session: SessionRecord, marks: Marks, last: int
) -> Summary | None:
    """The fork has no replaced turns, but what their tools did has happened for it too."""
    if session.replaced:
        agent = await services.agent_for(session.key)
        marks = await with_effects(services.reader(session.key), session, marks, agent, last)
    effects = Effects.load(marks.effects)
    calls = tuple(each._replace(turn=0) for each in effects.calls if each.turn <= last)
    return Summary(1, Effects(calls=calls, dropped=effects.dropped).dump()) if calls else None
