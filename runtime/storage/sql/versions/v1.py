"""The first schema.

MySQL commits each statement of it alone, so a step passes over what a crashed run already made.
"""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations

from runtime.storage.sql.types import ID, PART, PATH, TEXT


def upgrade(op: Operations) -> None:
    def table(name: str, *parts: Any, **options: Any) -> None:
        op.create_table(name, *parts, if_not_exists=True, **options)

    def index(name: str, on: str, columns: str, where: str = "", unique: bool = False) -> None:
        if not sa.inspect(op.get_bind()).has_index(on, name):
            partial = sa.text(where) if where else None
            op.create_index(
                name,
                on,
                columns.split(),
                unique=unique,
                sqlite_where=partial,
                postgresql_where=partial,
            )

    def key(name: str, kind: Any) -> sa.Column[Any]:
        return sa.Column(name, kind, primary_key=True, autoincrement=False)

    def required(kind: Any, names: str) -> list[sa.Column[Any]]:
        return [sa.Column(name, kind, nullable=False) for name in names.split()]

    table("runtime_schema", key("version", sa.Integer))
    table(
        "runtime_sessions",
        key("id", ID),
        *required(PATH, "path"),
        *required(sa.BigInteger, "created_at updated_at"),
        sa.Column("title", TEXT),
        *required(sa.Integer, "last_turn head revision cut summary_in_use latest_summary"),
        *required(sa.BigInteger, "input_tokens output_tokens cached_tokens"),
    )
    index(
        "runtime_sessions_behind",
        "runtime_sessions",
        "path cut latest_summary",
        "cut > latest_summary",
    )
    index("runtime_sessions_path", "runtime_sessions", "path", unique=True)
    table(
        "runtime_turns",
        key("session_id", sa.BigInteger),
        key("number", sa.Integer),
        *required(sa.String(16), "status"),
        *required(sa.Integer, "attempt size"),
        sa.Column("process", sa.BigInteger),
        sa.Column("run", sa.BigInteger),
        *required(sa.Boolean, "cancel_requested"),
        sa.Column("request_id", PART),
        sa.Column("fingerprint", sa.LargeBinary),
        *required(sa.Boolean, "refused"),
        sa.Column("finish_reason", TEXT),
        sa.Column("failure", TEXT),
        *required(sa.BigInteger, "input_tokens output_tokens cached_tokens"),
        sa.Column("metadata", TEXT),
        sa.CheckConstraint(
            "(status IN ('queued', 'running')) = (process IS NOT NULL)", name="runtime_turns_owned"
        ),
        sqlite_with_rowid=False,
    )
    index("runtime_turns_open", "runtime_turns", "process", "process IS NOT NULL")
    index(
        "runtime_turns_request",
        "runtime_turns",
        "session_id request_id",
        "request_id IS NOT NULL",
        unique=True,
    )
    table(
        "runtime_messages",
        key("session_id", sa.BigInteger),
        key("turn", sa.Integer),
        key("seq", sa.Integer),
        *required(sa.Integer, "attempt"),
        *required(sa.BigInteger, "created_at"),
        *required(sa.String(16), "role"),
        *required(TEXT, "text"),
        sa.Column("parts", TEXT),
        sa.Column("metadata", TEXT),
    )
    table(
        "runtime_summaries",
        key("session_id", sa.BigInteger),
        key("slot", sa.String(16)),
        *required(sa.Integer, "through"),
        *required(TEXT, "text"),
    )
    table(
        "runtime_vectors",
        key("session_id", sa.BigInteger),
        key("model", sa.BigInteger),
        key("digest", sa.BigInteger),
        *required(sa.LargeBinary, "vector"),
    )
    table(
        "runtime_vector_marks",
        key("session_id", ID),
        *required(sa.BigInteger, "model"),
        *required(sa.Integer, "next_turn"),
        *required(sa.BigInteger, "state"),
    )
    table("runtime_processes", key("id", ID), *required(sa.Double, "beat_at"))
    table(
        "runtime_notices",
        sa.Column("id", ID, primary_key=True),
        *required(sa.BigInteger, "process"),
        *required(PATH, "path"),
    )
    table(
        "runtime_leases",
        key("name", PATH),
        sa.Column("process", sa.BigInteger),
        sa.Column("tick", sa.Double),
    )
