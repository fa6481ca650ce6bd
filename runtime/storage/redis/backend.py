"""`Storage` in Redis. A commit loads, decides, and saves each session that has not changed."""

import json
import logging
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.resources import files
from typing import Any

import anyio
from coredis.exceptions import RedisError

from runtime.errors import StorageError
from runtime.storage.base import (
    DEFAULT_SILENCE,
    FORMAT_VERSION,
    MAX_PAGE_BYTES,
    ROW_BYTES,
    Beat,
    Lane,
    Migration,
    RolledBackError,
    Scan,
    Storage,
    Write,
    WriteOutcome,
    apply_all,
    damaged,
    newer_schema,
    no_schema,
)
from runtime.storage.charges import (
    CHARGES_PER_PAGE,
    ERASURE_LIFE,
    SEPARATOR,
    ChargePage,
    ChargeRange,
    ChargeRow,
    Spent,
    erased_ranges,
)
from runtime.storage.encoding import path_range, to_key, to_path
from runtime.storage.faults import decoding, raises_only_storage_errors
from runtime.storage.ledger import Ledger
from runtime.storage.news import NEWS_PER_READ, News, NewsKind
from runtime.storage.redis import rows
from runtime.storage.redis.connection import (
    PREFIX,
    TIMEOUT,
    RedisConnection,
    Value,
    open_connection,
)
from runtime.values.charges import Figures
from runtime.values.embeddings import VectorMark
from runtime.values.keys import SessionKey
from runtime.values.records import (
    Claim,
    Marks,
    MessageRecord,
    NoteRecord,
    SessionRecord,
    StoredTurn,
    Summary,
    TurnRecord,
    Unclaimed,
)

logger = logging.getLogger("runtime")

# A slow process would lose every race to a quick one, so after this many tries it reserves the
# session. A reservation expires soon, in case its holder is paused. It only makes saving fair:
# what makes it safe is the check of the session's version.
_TRIES_BEFORE_RESERVING = 3
_RESERVATION_MS = 1000
_RESERVED_PAUSE = 0.005
_COMMIT_TIMEOUT = 15.0
# The staged rows of a process that died expire this long after their last part.
_STAGED_MS = 60_000
# A script blocks Redis, so none reads more than this many sessions, turns, or rows of one turn.
_PAGE = 1000

_Applied = tuple[list[WriteOutcome], dict[SessionKey, list[rows.Command]]]

_COMMON, *_parts = re.split(
    r"\n--- (\w+)\n", (files(__package__) / "scripts.lua").read_text("utf-8")
)
_SCRIPTS = {name: _COMMON + body for name, body in zip(_parts[::2], _parts[1::2], strict=True)}


@asynccontextmanager
async def open_redis(url: str, create: bool) -> AsyncIterator[Storage]:
    async with open_connection(url) as connection:
        storage = RedisStorage(connection)
        storage.migration = await _migrate(connection, create)
        await _warn_of_loss(connection)
        yield storage


async def _migrate(connection: RedisConnection, create: bool) -> Migration:
    version = int(await connection.run(_SCRIPTS["stored_version"]))
    if not version and not create:
        raise no_schema(connection.name)
    if version > FORMAT_VERSION:
        raise newer_schema(connection.name, version, FORMAT_VERSION)
    for step in range(version + 1, FORMAT_VERSION + 1):
        await connection.run(_SCRIPTS[f"upgrade_to_{step}"])
    return Migration(version, FORMAT_VERSION)


async def _warn_of_loss(connection: RedisConnection) -> None:
    try:
        # INFO, since hosted services often forbid CONFIG.
        with anyio.fail_after(TIMEOUT):
            info = await connection.client.info()
    except (RedisError, OSError):
        return
    # Our keys never expire, so the `volatile` policies leave them alone.
    if str(info.get("maxmemory_policy")).startswith("allkeys"):
        logger.warning(
            "%s may evict conversations. Set maxmemory-policy noeviction.", connection.name
        )
    if not info.get("aof_enabled"):
        logger.warning(
            "%s can lose accepted messages. Set appendonly yes and appendfsync always.",
            connection.name,
        )


@raises_only_storage_errors
class RedisStorage(Storage):
    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection

    async def _run(self, name: str, *arguments: Value) -> Any:
        return await self._connection.run(_SCRIPTS[name], *arguments, repeatable=name != "save")

    async def commit(self, process: int, writes: Sequence[Write[Any]]) -> list[WriteOutcome]:
        outcomes = await self._commit_within(process, writes, _COMMIT_TIMEOUT)
        if None in outcomes:
            raise StorageError(
                f"{self._connection.name} has too many writers to one session. Try again."
            )
        return list(filter(None, outcomes))

    async def try_commit(
        self, process: int, writes: Sequence[Write[Any]]
    ) -> Sequence[WriteOutcome | None]:
        return await self._commit_within(process, writes, 0)

    async def _commit_within(
        self, process: int, writes: Sequence[Write[Any]], seconds: float
    ) -> list[WriteOutcome | None]:
        if not writes or writes[0].lane is not Lane.BULK:
            return await self._commit(process, writes, seconds, None)
        staged = f"{PREFIX}staged:{secrets.token_hex(8)}"
        try:
            return await self._commit(process, writes, seconds, staged)
        except StorageError:
            with suppress(StorageError):  # It expires in any case.
                await self._run("unstage", staged)
            raise

    async def _commit(
        self, process: int, writes: Sequence[Write[Any]], seconds: float, staged: str | None
    ) -> list[WriteOutcome | None]:
        """A write gives None if its session has lost a few races, and `seconds` have passed.

        With `staged`, the first session's rows travel in parts, and wait in that hash.
        """
        outcomes: dict[int, WriteOutcome] = {}
        todo = dict(enumerate(writes))
        races, deadline = 0, anyio.current_time() + seconds
        while races <= _TRIES_BEFORE_RESERVING or anyio.current_time() < deadline:
            batch = list(todo.values())
            ledgers, versions = await self._load(batch)
            try:
                if staged is None:
                    applied, commands = _apply(ledgers, batch, process)
                else:
                    applied, commands = await self._apply_and_stage(ledgers, batch, process, staged)
            except RolledBackError:
                if len(batch) < len(writes):  # The other sessions have been saved.
                    break
                raise
            outcomes.update(zip(todo, applied, strict=True))
            races += 1
            arguments: list[Value] = []
            for key, own in commands.items():
                words = [word for each in own for word in (len(each), *each)]
                # With nothing to save, there may still be a reservation to give up.
                if words or races > _TRIES_BEFORE_RESERVING:
                    arguments += (to_path(key), versions.get(key, ""), len(words), *words)
            reserve = _RESERVATION_MS if races >= _TRIES_BEFORE_RESERVING else 0
            stale, reserved = (
                await self._run("save", process, reserve, *arguments) if arguments else ((), ())
            )
            lost = {to_key(path.decode()) for path in (*stale, *reserved)}
            todo = {index: write for index, write in todo.items() if write.key in lost}
            if not todo:
                break
            if not stale:
                await anyio.sleep(_RESERVED_PAUSE)
        if todo and staged:
            with suppress(StorageError):  # It expires in any case.
                await self._run("unstage", staged)
        return [None if index in todo else outcomes[index] for index in range(len(writes))]

    async def _apply_and_stage(
        self, ledgers: dict[SessionKey, Ledger], writes: list[Write[Any]], process: int, staged: str
    ) -> _Applied:
        """Do a bulk write's work in small pieces, which hold up neither our loop nor Redis."""
        in_thread = partial(anyio.to_thread.run_sync, limiter=anyio.CapacityLimiter(1))
        outcomes, commands = await in_thread(_apply, ledgers, writes, process)
        key = writes[0].key
        if session := ledgers[key].session:
            parts, commands[key] = await in_thread(rows.stage, commands[key], session.id, staged)
            await self._run("unstage", staged)  # What a try that lost a race has left.
            for part in parts:
                await self._run("stage", staged, _STAGED_MS, *part)
        return outcomes, commands

    async def _load(
        self, writes: Sequence[Write[Any]]
    ) -> tuple[dict[SessionKey, Ledger], dict[SessionKey, bytes]]:
        wanted: dict[SessionKey, set[str]] = {write.key: set() for write in writes}
        for write in writes:
            if write.wanted is not None:
                wanted[write.key].add(write.wanted)
        arguments: list[Value] = []
        for key, ids in wanted.items():
            arguments += (to_path(key), len(ids), *ids)
        ledgers, versions = {}, {}
        for key, found in zip(wanted, await self._run("load", *arguments), strict=True):
            ledgers[key] = rows.read_ledger(key, found)
            if found:
                versions[key] = rows.read_version(found[0])
        return ledgers, versions

    async def session(self, key: SessionKey) -> SessionRecord | None:
        value = await self._run("session", to_path(key))
        with decoding(key):
            return rows.read_session(value) if value else None

    async def turns(
        self, session_id: int, first: int, last: int, from_row: int = 0
    ) -> list[StoredTurn]:
        turns: list[StoredTurn] = []
        for start in range(max(first, 1), last + 1, _PAGE):
            page = await self._page(session_id, start, min(start + _PAGE - 1, last), from_row)
            for record, found in page:
                # Rows are never rewritten, so the rest of a huge turn is as of the same moment.
                number = record.number
                for row in range(from_row + _PAGE, record.size, _PAGE):
                    more = await self._page(session_id, number, number, row)
                    if not more:
                        return []  # The session was deleted meanwhile.
                    found += more[0][1][: record.size - row]
                turns.append(StoredTurn(record, tuple(found)))
            if len(page) < _PAGE:
                break
        return turns

    async def page_end(self, session_id: int, first: int, last: int) -> int:
        return int(await self._run("page_end", session_id, first, last, MAX_PAGE_BYTES, ROW_BYTES))

    async def _page(
        self, session_id: int, first: int, last: int, from_row: int
    ) -> list[tuple[TurnRecord, list[MessageRecord | NoteRecord]]]:
        """Read these turns, each with at most `_PAGE` of its rows."""
        page = await self._run("turns", session_id, first, last, from_row, from_row + _PAGE)
        if page is None:
            raise damaged(session_id, "some of its rows are missing or cannot be read")
        with decoding(session_id):
            return [
                (rows.read_turn(turn), list(map(rows.read_message, values)))
                for turn, *values in page
            ]

    async def marks(self, session_id: int) -> Marks:
        cut, *summaries = await self._run("marks", session_id)
        with decoding(session_id):
            found = (Summary(*json.loads(each)) if each else None for each in summaries)
            return Marks(int(cut or 0), *found)

    async def blob(self, session_id: int, blob_id: str) -> bytes | None:
        data: bytes | None = await self._run("blob", session_id, blob_id)
        return data

    async def vectors(
        self, session_id: int, model: int, digests: Sequence[int]
    ) -> dict[int, bytes]:
        found = await self._run("vectors", session_id, *(f"{model}.{each}" for each in digests))
        return {digest: vector for digest, vector in zip(digests, found, strict=True) if vector}

    async def vector_marks(self, session_ids: Sequence[int]) -> dict[int, VectorMark]:
        found = zip(session_ids, await self._run("vector_marks", *session_ids), strict=True)
        return {session_id: VectorMark(*json.loads(mark)) for session_id, mark in found if mark}

    async def scan(self, scan: Scan) -> list[SessionRecord]:
        low, high = _lex_range(*path_range(scan.owner, scan.after, scan.after_tenant))
        found: list[SessionRecord] = []
        is_filtered = scan.idle_before is not None or scan.updated_since is not None
        size = _PAGE if is_filtered else min(scan.limit, _PAGE)
        while len(found) < scan.limit:
            index = "behind" if scan.behind else "paths"
            paths, values = await self._run("range", index, low, high, size)
            found += filter(scan.matches, _sessions(paths, values))
            if len(paths) < size:
                break
            low = f"({paths[-1].decode()}"
        return found[: scan.limit]

    async def sessions(self, keys: Sequence[SessionKey]) -> list[SessionRecord]:
        return _sessions(*await self._run("sessions", *map(to_path, keys)))

    async def recent_sessions(
        self, scope: tuple[str, str, str], limit: int, offset: int
    ) -> list[SessionRecord] | None:
        found = await self._run("recent", *_lex_range(*path_range(scope)), offset, limit)
        return None if found is None else _sessions(*found)

    async def charges(self, wanted: ChargeRange) -> ChargePage:
        bounds = _lex_range(wanted.low, wanted.high)
        paths, values = await self._run("charges", *bounds, CHARGES_PER_PAGE)
        found = [
            (path, Figures(*map(int, value.split())))
            for path, value in zip(map(bytes.decode, paths), values, strict=True)
            if wanted.has_day_of(path)
        ]
        is_full = len(paths) == CHARGES_PER_PAGE
        return ChargePage(found, wanted.after(paths[-1].decode()) if is_full else None)

    async def spent(self, process: int, wanted: ChargeRange) -> Spent:
        return Spent(*await self._run("spent", *_lex_range(wanted.low, wanted.high), process))

    async def erase_charges(self, owner: tuple[str, ...], at: int) -> bool:
        erasure = SEPARATOR.join(owner), at, ERASURE_LIFE // 1000
        for low, high, *_ in erased_ranges(owner):
            page = *_lex_range(low, high), CHARGES_PER_PAGE
            if await self._run("erase_charges", *page, *erasure) == CHARGES_PER_PAGE:
                return True
        return False

    async def restore_charges(self, rows: Sequence[ChargeRow]) -> None:
        await self._run("restore_charges", json.dumps(rows))

    async def beat(self, process: int, silence: float = DEFAULT_SILENCE) -> Beat:
        at, oldest_version, shortest, longest = await self._run(
            "beat", process, FORMAT_VERSION, silence, DEFAULT_SILENCE
        )
        return Beat(float(at), oldest_version, float(shortest), float(longest))

    async def claims_of(self, process: int) -> list[tuple[SessionKey, Claim]]:
        return _claims(process, await self._run("claims_of", process))

    async def claims_of_silent(self, now: float) -> list[tuple[SessionKey, Claim]]:
        found = await self._run("claims_of_silent", repr(now), DEFAULT_SILENCE)
        return [each for process, flat in found for each in _claims(int(process), flat)]

    async def unclaimed(
        self,
        queue: str,
        owner: tuple[str, ...] = (),
        after: SessionKey | None = None,
        after_tenant: str | None = None,
        limit: int = 100,
    ) -> list[Unclaimed]:
        low, high = _lex_range(*path_range(owner, after, after_tenant))
        return list(map(rows.read_unclaimed, await self._run("unclaimed", queue, low, high, limit)))

    async def overdue(self, now: int, limit: int) -> list[Unclaimed]:
        return list(map(rows.read_unclaimed, await self._run("overdue", now, limit)))

    async def due_reminders(self, queue: str, now: int, limit: int) -> list[tuple[int, SessionKey]]:
        found = await self._run("due_reminders", queue, now, limit)
        return [(int(session_id), to_key(path.decode())) for session_id, path in found]

    async def take_notices(self, process: int) -> set[SessionKey]:
        # Not repeated: the caller must hear that notices may have been lost.
        paths = await self._connection.run(_SCRIPTS["take_notices"], process, repeatable=False)
        return {to_key(path.decode()) for path in paths}

    async def watch(self, process: int, add: Sequence[str], remove: Sequence[str]) -> None:
        await self._run("watch", process, len(add), *add, *remove)

    async def take_news(self, process: int) -> list[News] | None:
        # Not repeated: the caller must hear that news may have been lost.
        script = _SCRIPTS["take_news"]
        found = await self._connection.run(script, process, NEWS_PER_READ, repeatable=False)
        if found is None:
            return None
        pairs = (each.decode().split(" ", 1) for each in found)
        return [News(to_key(path), NewsKind(kind)) for kind, path in pairs]

    async def retire(self, process: int) -> None:
        await self._run("retire", process)

    async def take_lease(self, name: str, process: int, tick: float | None = None) -> bool:
        return bool(await self._run("take_lease", name, process, *([] if tick is None else [tick])))

    async def release_lease(self, name: str, process: int) -> None:
        await self._run("release_lease", name, process)

    async def last_tick(self, name: str) -> float | None:
        tick = await self._run("last_tick", name)
        return None if tick is None else float(tick)


def _apply(ledgers: dict[SessionKey, Ledger], writes: list[Write[Any]], process: int) -> _Applied:
    outcomes = apply_all(ledgers, writes)
    return outcomes, {key: list(rows.commands(each, process)) for key, each in ledgers.items()}


def _sessions(paths: Sequence[bytes], values: Sequence[bytes | None]) -> list[SessionRecord]:
    return [
        rows.read_session_or_stub(to_key(path.decode()), value)
        for path, value in zip(paths, values, strict=True)
        if value is not None
    ]


def _lex_range(low: str, high: str | None) -> tuple[str, str]:
    """Spell the bounds from `path_range` as ZRANGEBYLEX takes them."""
    return f"[{low}", "+" if high is None else f"({high}"


def _claims(process: int, flat: Sequence[bytes]) -> list[tuple[SessionKey, Claim]]:
    pairs = zip(flat[::2], flat[1::2], strict=True)
    return [(to_key(path.decode()), Claim(process, int(run))) for run, path in pairs]
