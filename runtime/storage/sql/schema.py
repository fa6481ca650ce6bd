"""The tables as they are now. A change here needs a step in `migrations`."""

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
    Text,
    text,
)

# On SQLite only a column of type INTEGER can be the row id.
Id = BigInteger().with_variant(Integer(), "sqlite")

metadata = MetaData()


def _usage() -> list[Column[int]]:
    names = ("input_tokens", "output_tokens", "cached_tokens")
    return [Column(name, BigInteger, nullable=False) for name in names]


versions = Table(
    "runtime_schema", metadata, Column("version", Integer, primary_key=True, autoincrement=False)
)

sessions = Table(
    "runtime_sessions",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    Column("path", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("updated_at", BigInteger, nullable=False),
    Column("title", Text),
    Column("last_turn", Integer, nullable=False),
    Column("head", Integer, nullable=False),
    Column("revision", Integer, nullable=False),
    Column("cut", Integer, nullable=False),
    Column("summary_in_use", Integer, nullable=False),
    Column("latest_summary", Integer, nullable=False),
    *_usage(),
    Index("runtime_sessions_path", "path", unique=True),
    Index("runtime_sessions_behind", "path", sqlite_where=text("cut > latest_summary")),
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
    Column("request_id", Text),
    Column("fingerprint", LargeBinary),
    Column("refused", Boolean, nullable=False),
    Column("finish_reason", Text),
    Column("failure", Text),
    *_usage(),
    Column("metadata", Text),
    CheckConstraint(
        "(status IN ('queued', 'running')) = (process IS NOT NULL)", name="runtime_turns_owned"
    ),
    Index("runtime_turns_open", "process", sqlite_where=text("process IS NOT NULL")),
    Index(
        "runtime_turns_request",
        "session_id",
        "request_id",
        unique=True,
        sqlite_where=text("request_id IS NOT NULL"),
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
    Column("text", Text, nullable=False),
    Column("parts", Text),
    Column("metadata", Text),
)

summaries = Table(
    "runtime_summaries",
    metadata,
    Column("session_id", BigInteger, primary_key=True, autoincrement=False),
    Column("slot", String(16), primary_key=True),
    Column("through", Integer, nullable=False),
    Column("text", Text, nullable=False),
)

processes = Table(
    "runtime_processes",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    Column("beat_at", Double, nullable=False),
)

notices = Table(
    "runtime_notices",
    metadata,
    Column("id", Id, primary_key=True),
    Column("process", BigInteger, nullable=False),
    Column("path", Text, nullable=False),
)
