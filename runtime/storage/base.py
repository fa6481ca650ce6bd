"""The contract that each kind of storage fulfils."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Generic, NamedTuple, TypeVar

import anyio

from runtime.errors import SessionRuntimeError, StorageError
from runtime.storage.charges import ChargePage, ChargeRange, ChargeRow, Spent
from runtime.storage.ledger import Ledger
from runtime.storage.news import News
from runtime.values.attachments import Blobs
from runtime.values.embeddings import VectorMark
from runtime.values.keys import SessionKey
from runtime.values.messages import PromptMessage, Usage
from runtime.values.records import Claim, Marks, SessionRecord, StoredTurn, TurnRecord, Unclaimed

logger = logging.getLogger("runtime")

T = TypeVar("T")

# The version of what this release stores, on every kind of storage.
FORMAT_VERSION = 2
# Seconds. It also applies to processes of format 1, which declare no silence of their own.
DEFAULT_SILENCE = 10.0
POLL_INTERVAL = 0.08
# How many reads for tenants run at once, besides those of turns. See `fair_reads.py`.
READ_SLOTS = 3
# A commit takes no further write once their sizes add up to this.
MAX_COMMIT_BYTES = 2**20
# What a row counts for besides its text. So a commit also has at most about 500 writes.
ROW_BYTES = 2048
# A page of turns takes no further turn once their sizes add up to this.
MAX_PAGE_BYTES = 4 * 2**20

# With some versions of anyio, a native asyncio cancellation, as from `asyncio.timeout`, returns
# from a read whose thread goes on. The storage then leaves that thread's end here, so that the read
# keeps its slot until then.
abandoned_read: ContextVar[Future[None] | None] = ContextVar("abandoned_read", default=None)


class Lane(StrEnum):
    """Each lane has commits and connections of its own, so that none waits for another."""

    ORDINARY = "ordinary"
    # A write that is too large for an ordinary commit.
    BULK = "bulk"
    # How much a deletion removes is not known until it runs.
    DELETION = "deletion"
    # No write starts here. Ordinary ones move here while another process holds their session.
    CONTENDED = "contended"


# How many commits each lane may have under way.
LANE_WIDTHS = {Lane.ORDINARY: 1, Lane.BULK: 2, Lane.DELETION: 2, Lane.CONTENDED: 2}


def text_size(text: str | None) -> int:
    """An upper bound on its bytes in UTF-8, found without reading it."""
    return 0 if text is None else len(text) if text.isascii() else 4 * len(text)


def message_size(message: PromptMessage | None) -> int:
    """About what its row adds to a commit. No message still counts as a row."""
    if message is None:
        return ROW_BYTES
    size = ROW_BYTES + text_size(message.text) + len(message.reasoning) + text_size(message.author)
    if message.tool_calls or message.opaque or message.parts:
        size += len(repr((message.tool_calls, message.opaque, message.parts)))
    return size


def blobs_size(blobs: Blobs | None) -> int:
    return sum(ROW_BYTES + len(data) for data in blobs.values()) if blobs else 0


def lane_for(blobs: Blobs | None) -> Lane:
    """The lane of a turn's write. Large attachments must not hold up the commits of others."""
    return Lane.BULK if blobs and blobs_size(blobs) > MAX_COMMIT_BYTES else Lane.ORDINARY


@dataclass(frozen=True, slots=True)
class Write(ABC, Generic[T]):
    """One atomic change to one session."""

    key: SessionKey

    @property
    def wanted(self) -> str | None:
        """The `request_id` of a turn that the ledger must hold, if it is stored."""
        return None

    @property
    def stored_bytes(self) -> int:
        """About how much it stores. A write that can hold much text must count it."""
        return ROW_BYTES

    @property
    def lane(self) -> Lane:
        return Lane.ORDINARY

    @abstractmethod
    def apply(self, ledger: Ledger) -> T:
        """Change the ledger, or refuse by raising while the ledger is consistent."""

    def apply_to_damaged(self, ledger: Ledger) -> T:
        """Stands in for `apply` when the session's rows are missing or cannot be decoded."""
        raise damaged(self.key, "some of its rows are missing or cannot be read")


class WriteOutcome(NamedTuple):
    """What a write returned or raised, and its session just after it. A damaged one is None."""

    result: Any
    error: SessionRuntimeError | None
    session: SessionRecord | None
    open_turns: Sequence[TurnRecord]
    # The claims on the session before the transaction, and the session just before this write.
    claims: Collection[Claim] = ()
    session_before: SessionRecord | None = None


def apply_all(
    ledgers: Mapping[SessionKey, Ledger], writes: Sequence[Write[Any]]
) -> list[WriteOutcome]:
    outcomes = []
    for write in writes:
        ledger = ledgers[write.key]
        before = ledger.session
        try:
            apply = write.apply if ledger.damaged is None else write.apply_to_damaged
            result, error = apply(ledger), None
        except SessionRuntimeError as refusal:
            result, error = None, refusal
        except Exception as fault:
            # The ledger may be half changed, so the other writes must be tried without this one.
            logger.exception("A write to %r failed", write.key)
            raise RolledBackError(f"A write met an unexpected error: {fault!r}.") from fault
        turns, claims = ledger.open_turns(), ledger.loaded_claims
        outcomes.append(WriteOutcome(result, error, ledger.session, turns, claims, before))
    return outcomes


class Scan(NamedTuple):
    """The next sessions, in order of key, whose keys begin with the parts in `owner`."""

    owner: tuple[str, ...] = ()
    after: SessionKey | None = None
    limit: int = 500
    idle_before: int | None = None
    # Only the sessions that need a new summary, as their cut is past their latest one.
    behind: bool = False
    after_tenant: str | None = None
    updated_since: int | None = None

    def matches(self, session: SessionRecord) -> bool:
        key = session.key
        return (
            (key.tenant, key.user, key.source)[: len(self.owner)] == self.owner
            and (self.after is None or key > self.after)
            and (self.after_tenant is None or key.tenant > self.after_tenant)
            and (self.idle_before is None or session.updated_at < self.idle_before)
            and (self.updated_since is None or session.updated_at >= self.updated_since)
            and (not self.behind or session.cut > session.latest_summary)
        )


class Beat(NamedTuple):
    """What a process learns from its own heartbeat."""

    # The database's clock, in seconds.
    at: float
    # The lowest format version among the processes that have not retired or been forgotten.
    oldest_version: int
    # The least and the greatest silence that those processes have declared.
    shortest_silence: float
    longest_silence: float
    # What `Storage.dead_processes` would answer.
    dead: Sequence[int] = ()


class Migration(NamedTuple):
    """The schema's version before and after opening. 0 is none."""

    found: int
    reached: int


def no_schema(name: str) -> StorageError:
    return StorageError(
        f"{name} holds nothing of session-runtime. "
        "Name another database, or set this one up with `session-runtime migrate`."
    )


class LastingStorageError(StorageError):
    """Trying again cannot help until someone has mended the database."""


class UnexpectedStorageError(StorageError):
    """Our own code failed, and may do so every time."""


class RolledBackError(StorageError):
    """A transaction left nothing behind, and its content may be what made it fail."""


class LockedError(StorageError):
    """A transaction gave up waiting for another's lock, and left nothing behind."""


class DamagedError(LastingStorageError):
    """Rows of one session are missing or cannot be decoded. Trying again will not help."""


def damaged(session: SessionKey | int, how: str) -> DamagedError:
    """`session` is its key, or its id where only that is known."""
    name = f"with the id {session}" if isinstance(session, int) else repr(session)
    return DamagedError(
        f"The session {name} is damaged: {how}. Restore it from a backup, or delete it."
    )


def newer_schema(name: str, stored: int, known: int) -> StorageError:
    return StorageError(
        f"{name} was written by a newer version of session-runtime: its schema is version "
        f"{stored}, and this release knows up to {known}. Upgrade session-runtime."
    )


class Reader(ABC):
    """Reads of conversations, from the storage itself or through a tenant's share of it."""

    __slots__ = ()

    @abstractmethod
    async def session(self, key: SessionKey) -> SessionRecord | None: ...

    @abstractmethod
    async def turns(
        self, session_id: int, first: int, last: int, from_row: int = 0
    ) -> list[StoredTurn]:
        """Read turns `first` to `last`, both included. Each is as of one moment.

        With `from_row`, earlier rows are left out, and the turn's `options` and `metadata` may be.
        """

    @abstractmethod
    async def marks(self, session_id: int) -> Marks:
        """Read the cut and the summaries, as of one moment."""

    @abstractmethod
    async def blob(self, session_id: int, blob_id: str) -> bytes | None:
        """Read the bytes of an attachment, if that session has it."""

    @abstractmethod
    async def vectors(
        self, session_id: int, model: int, digests: Sequence[int]
    ) -> dict[int, bytes]:
        """Read those that are stored, of up to 500 texts."""

    @abstractmethod
    async def vector_marks(self, session_ids: Sequence[int]) -> dict[int, VectorMark]:
        """Read those that are stored, of up to 500 sessions."""

    @abstractmethod
    async def scan(self, scan: Scan) -> list[SessionRecord]: ...


class Storage(Reader):
    """Any method may raise `StorageError`. After one from `commit`, the outcome is unknown."""

    migration: Migration | None = None
    # How many turns may load their history at once.
    turn_read_slots = 16

    @abstractmethod
    async def commit(self, process: int, writes: Sequence[Write[Any]]) -> list[WriteOutcome]:
        """Apply `writes` in order, durably and each session's atomically, and notify others.

        They all belong to one lane. Commits of other sessions may be under way meanwhile.
        """

    async def try_commit(
        self, process: int, writes: Sequence[Write[Any]]
    ) -> Sequence[WriteOutcome | None]:
        """Like `commit`, but ordinary writes hardly wait for a session that another process holds.

        The writes of such a session are not stored, and give None. So may those of other sessions.
        """
        return await self.commit(process, writes)

    async def page_end(self, session_id: int, first: int, last: int) -> int:
        """The turn that brings those from `first` on to `MAX_PAGE_BYTES`, or else `last`."""
        return last

    async def sessions(self, keys: Sequence[SessionKey]) -> list[SessionRecord]:
        """Read those that are stored, of up to 500 sessions, in any order."""
        return [session for key in keys if (session := await self.session(key))]

    async def usage_page(
        self, owner: tuple[str, ...], after: SessionKey | None
    ) -> tuple[Usage, SessionKey | None]:
        """Total the usage of `owner`'s next sessions. Give the last key, if more may follow."""
        page = await self.scan(scan := Scan(owner, after))
        total = sum((each.usage for each in page), Usage())
        return total, page[-1].key if len(page) == scan.limit else None

    @abstractmethod
    async def recent_sessions(
        self, scope: tuple[str, str, str], limit: int, offset: int
    ) -> list[SessionRecord] | None:
        """List sessions of a tenant, user and source, the most recently active first, then by key.

        Return None while there is no index to answer from. The caller must then scan.
        """

    async def settle_charges(self, at: int, wait: bool = True) -> None:
        """Bring all stored counts into the charges, unless commits add them there directly.

        Without `wait`, raise `LockedError` if another process is doing so.
        """

    @abstractmethod
    async def charges(self, wanted: ChargeRange) -> ChargePage:
        """Read the first rows of a range, in order of path."""

    @abstractmethod
    async def spent(self, process: int, wanted: ChargeRange) -> Spent:
        """Total the tokens of a range whose paths alone select its days."""

    @abstractmethod
    async def erase_charges(self, owner: tuple[str, ...], at: int) -> bool:
        """Note the erasure, and delete a page of its `erased_ranges`. Say if more may be left."""

    @abstractmethod
    async def restore_charges(self, rows: Sequence[ChargeRow]) -> None:
        """Raise each stored figure to the one given, for up to a page of rows."""

    async def scrub(self) -> None:
        """Remove what is left of deleted rows from our own files, where we have any.

        It waits for no reader. If one prevents it, it happens at a later `beat`, as it does after
        any deletion.
        """

    @abstractmethod
    async def beat(self, process: int, silence: float = DEFAULT_SILENCE) -> Beat:
        """Record that `process` is alive, and may be forgotten after `silence` seconds."""

    @property
    def detects_deaths(self) -> bool:
        """Whether `dead_processes` can ever list one."""
        return False

    async def dead_processes(self) -> Sequence[int]:
        """List the processes that have surely ended, and are neither retired nor forgotten."""
        return ()

    @abstractmethod
    async def claims_of(self, process: int) -> list[tuple[SessionKey, Claim]]:
        """List the open turns that `process` owns."""

    @abstractmethod
    async def claims_of_silent(self, now: float) -> list[tuple[SessionKey, Claim]]:
        """Forget each process whose declared silence has run out by `now`, the database's time.

        Then list the claims of all processes that are forgotten or retired.
        """

    @abstractmethod
    async def unclaimed(
        self,
        queue: str,
        owner: tuple[str, ...] = (),
        after: SessionKey | None = None,
        after_tenant: str | None = None,
        limit: int = 100,
    ) -> list[Unclaimed]:
        """List the entries of `queue` whose keys begin with the parts in `owner`, in order of key.

        `after` skips the keys up to that one, and `after_tenant` those up to that tenant's last.
        """

    @abstractmethod
    async def overdue(self, now: int, limit: int) -> list[Unclaimed]:
        """List the entries of any queue whose `wake_at` is `now` or earlier, the earliest first."""

    @abstractmethod
    async def due_reminders(self, queue: str, now: int, limit: int) -> list[tuple[int, SessionKey]]:
        """List the ids and keys of sessions with a reminder in `queue` that is due by `now`.

        Tenants take turns: each one's earliest comes before any one's second.
        """

    @property
    def wakes_waiters(self) -> bool:
        """Whether `wait_for_notice` is woken by the database, and does not just sleep."""
        return False

    async def wait_for_notice(self, process: int) -> None:
        """Return when it is worth looking for notices. It never raises `StorageError`."""
        await anyio.sleep(POLL_INTERVAL)

    @abstractmethod
    async def take_notices(self, process: int) -> set[SessionKey]:
        """Return the sessions with turns of `process` that others changed since the last call."""

    @abstractmethod
    async def watch(self, process: int, add: Sequence[str], remove: Sequence[str]) -> None:
        """Change which paths `process` gets news of, by up to 500 each way. It can be repeated.

        Removing `PRESENCE` drops its news. A process that is forgotten loses watches and news.
        """

    @property
    def commits_overlap(self) -> bool:
        """Whether a commit that began before `watch` can land after it, and so leave no news."""
        return False

    @abstractmethod
    async def take_news(self, process: int) -> list[News] | None:
        """Remove and return its oldest news. Return None unless it watches `PRESENCE`."""

    @abstractmethod
    async def retire(self, process: int) -> None:
        """Forget `process`, which is closing or dead."""

    @abstractmethod
    async def take_lease(self, name: str, process: int, tick: float | None = None) -> bool:
        """Let `process` run the job `name`, unless a process that is not forgotten holds it.

        With `tick`, refuse unless it is later than the last recorded tick, and then record it.
        """

    @abstractmethod
    async def release_lease(self, name: str, process: int) -> None: ...

    @abstractmethod
    async def last_tick(self, name: str) -> float | None: ...
