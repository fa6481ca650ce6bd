"""The tables as they are now. A change here needs a step in `versions/`."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    text,
)

from runtime.storage.sql.types import BYTES, ID, PART, PATH, TEXT

metadata = MetaData()


def _where(condition: str) -> dict[str, Any]:
    """Make an index partial, where the database can."""
    return {"sqlite_where": text(condition), "postgresql_where": text(condition)}


def _usage() -> list[Column[int]]:
    names = ("input_tokens", "output_tokens", "cached_tokens")
    return [Column(name, BigInteger, nullable=False) for name in names]


versions = Table(
    "runtime_schema", metadata, Column("version", Integer, primary_key=True, autoincrement=False)
)

sessions = Table(
    "runtime_sessions",
    metadata,
    Column("id", ID, primary_key=True, autoincrement=False),
    Column("path", PATH, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("updated_at", BigInteger, nullable=False),
    Column("title", TEXT),
    Column("last_turn", Integer, nullable=False),
    Column("head", Integer, nullable=False),
    Column("revision", Integer, nullable=False),
    Column("cut", Integer, nullable=False),
    Column("summary_in_use", Integer, nullable=False),
    Column("latest_summary", Integer, nullable=False),
    *_usage(),
    Column("replaced", TEXT),
    Column("effects", Integer),
    Column("reminders", TEXT),
    # It has one more index, which differs between databases: see `recency.py`.
    Index("runtime_sessions_path", "path", unique=True),
    Index(
        "runtime_sessions_behind", "path", "cut", "latest_summary", **_where("cut > latest_summary")
    ),
)

turns = Table(
    "runtime_turns",
    metadata,
    Column("session_id", BigInteger, primary_key=True, autoincrement=False),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("status", String(16), nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("size", Integer, nullable=False),
    Column("process", BigInteger),
    Column("run", BigInteger),
    Column("cancel_requested", Boolean, nullable=False),
    Column("request_id", PART),
    Column("fingerprint", LargeBinary),
    Column("refused", Boolean, nullable=False),
    Column("finish_reason", TEXT),
    Column("failure", TEXT),
    *_usage(),
    Column("metadata", TEXT),
    Column("resume", PART),
    Column("options", TEXT),
    Column("deaths", Integer),
    Column("wake_at", BigInteger),
    Column("adopter", BigInteger),
    Column("fit", TEXT),
    Column("replaces", Integer),
    Column("burst_at", BigInteger),
    Column("merged_into", Integer),
    Column("awaits_user", Boolean),
    CheckConstraint(
        "(status IN ('queued', 'running')) = (process IS NOT NULL)", name="runtime_turns_owned"
    ),
    Index("runtime_turns_open", "process", **_where("process IS NOT NULL")),
    Index(
        "runtime_turns_request",
        "session_id",
        "request_id",
        unique=True,
        **_where("request_id IS NOT NULL"),
    ),
    sqlite_with_rowid=False,
)

messages = Table(
    "runtime_messages",
    metadata,
    Column("session_id", BigInteger, primary_key=True, autoincrement=False),
    Column("turn", Integer, primary_key=True, autoincrement=False),
    Column("seq", Integer, primary_key=True, autoincrement=False),
    Column("attempt", Integer, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("role", String(16), nullable=False),
    Column("text", TEXT, nullable=False),
    Column("parts", TEXT),
    Column("metadata", TEXT),
)

blobs = Table(
    "runtime_blobs",
    metadata,
    Column("session_id", BigInteger, primary_key=True, autoincrement=False),
    Column("id", PART, primary_key=True),
    Column("piece", Integer, primary_key=True, autoincrement=False),
    Column("data", BYTES, nullable=False),
)

unclaimed = Table(
    "runtime_unclaimed",
    metadata,
    Column("session_id", ID, primary_key=True, autoincrement=False),
    Column("path", PATH, nullable=False),
    Column("number", Integer, nullable=False),
    Column("queue", PART, nullable=False),
    Column("wake_at", BigInteger),
    Column("deaths", Integer, nullable=False),
    Index("runtime_unclaimed_queue", "queue", "path"),
    Index("runtime_unclaimed_wake", "wake_at", **_where("wake_at IS NOT NULL")),
)

reminders = Table(
    "runtime_reminders",
    metadata,
    Column("session_id", BigInteger, primary_key=True, autoincrement=False),
    Column("queue", PART, primary_key=True),
    Column("tenant", PART, nullable=False),
    Column("due", BigInteger, nullable=False),
    Index("runtime_reminders_due", "queue", "due"),
)

summaries = Table(
    "runtime_summaries",
    metadata,
    Column("session_id", BigInteger, primary_key=True, autoincrement=False),
    Column("slot", String(16), primary_key=True),
    Column("through", Integer, nullable=False),
    Column("text", TEXT, nullable=False),
)

vectors = Table(
    "runtime_vectors",
    metadata,
    Column("session_id", BigInteger, primary_key=True, autoincrement=False),
    Column("model", BigInteger, primary_key=True, autoincrement=False),
    Column("digest", BigInteger, primary_key=True, autoincrement=False),
    Column("vector", LargeBinary, nullable=False),
)

vector_marks = Table(
    "runtime_vector_marks",
    metadata,
    Column("session_id", ID, primary_key=True, autoincrement=False),
    Column("model", BigInteger, nullable=False),
    Column("next_turn", Integer, nullable=False),
    Column("state", BigInteger, nullable=False),
)

charges = Table(
    "runtime_charges",
    metadata,
    Column("path", PATH, primary_key=True),
    Column("day", String(10), nullable=False),
    Column("calls", BigInteger, nullable=False),
    *_usage(),
    Column("estimated_input", BigInteger, nullable=False),
    Column("estimated_output", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

counts = Table(
    "runtime_counts",
    metadata,
    Column("id", ID, primary_key=True),
    Column("process", BigInteger, nullable=False),
    Column("number", BigInteger, nullable=False),
    Column("data", TEXT, nullable=False),
)

last_batches = Table(
    "runtime_last_batches",
    metadata,
    Column("process", ID, primary_key=True, autoincrement=False),
    Column("number", BigInteger, nullable=False),
    Column("at", BigInteger, nullable=False),
)

erasures = Table(
    "runtime_erasures",
    metadata,
    Column("digest", ID, primary_key=True, autoincrement=False),
    Column("at", BigInteger, nullable=False),
)

processes = Table(
    "runtime_processes",
    metadata,
    Column("id", ID, primary_key=True, autoincrement=False),
    Column("beat_at", Double, nullable=False),
    # A process of format 1 leaves these two null.
    Column("version", Integer),
    Column("silence", Double),
)

notices = Table(
    "runtime_notices",
    metadata,
    Column("id", ID, primary_key=True),
    Column("process", BigInteger, nullable=False),
    Column("path", PATH, nullable=False),
)

watches = Table(
    "runtime_watches",
    metadata,
    Column("path", PATH, primary_key=True),
    Column("process", BigInteger, primary_key=True, autoincrement=False),
    Index("runtime_watches_process", "process"),
)

news = Table(
    "runtime_news",
    metadata,
    Column("id", ID, primary_key=True),
    Column("process", BigInteger, nullable=False),
    Column("path", PATH, nullable=False),
    Column("kind", String(16), nullable=False),
)

leases = Table(
    "runtime_leases",
    metadata,
    Column("name", PATH, primary_key=True),
    Column("process", BigInteger),
    Column("tick", Double),
)
