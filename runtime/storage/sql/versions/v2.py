"""Turns that no process owns, attachments, charges, versioned heartbeats and a listing index.

Processes of version 1 keep running through this step. They name their columns in every statement,
so they do not notice new tables and nullable columns, and adding those rebuilds no table.

MySQL commits each statement alone, so the step skips whatever a crashed run has already made.
"""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations

from runtime.storage.sql import recency
from runtime.storage.sql.types import BYTES, ID, PART, PATH, TEXT


def upgrade(op: Operations) -> None:
    def index(name: str, table: str, columns: list[str], where: str = "") -> None:
        if not sa.inspect(op.get_bind()).has_index(table, name):
            partial = sa.text(where) if where else None
            op.create_index(name, table, columns, sqlite_where=partial, postgresql_where=partial)

    op.create_table(
        "runtime_unclaimed",
        sa.Column("session_id", ID, primary_key=True, autoincrement=False),
        sa.Column("path", PATH, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("queue", PART, nullable=False),
        sa.Column("wake_at", sa.BigInteger),
        sa.Column("deaths", sa.Integer, nullable=False),
        if_not_exists=True,
    )
    index("runtime_unclaimed_queue", "runtime_unclaimed", ["queue", "path"])
    index("runtime_unclaimed_wake", "runtime_unclaimed", ["wake_at"], "wake_at IS NOT NULL")

    op.create_table(
        "runtime_blobs",
        sa.Column("session_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("id", PART, primary_key=True),
        sa.Column("piece", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("data", BYTES, nullable=False),
        if_not_exists=True,
    )

    op.create_table(
        "runtime_reminders",
        sa.Column("session_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("queue", PART, primary_key=True),
        sa.Column("tenant", PART, nullable=False),
        sa.Column("due", sa.BigInteger, nullable=False),
        if_not_exists=True,
    )
    index("runtime_reminders_due", "runtime_reminders", ["queue", "due"])

    op.create_table(
        "runtime_watches",
        sa.Column("path", PATH, primary_key=True),
        sa.Column("process", sa.BigInteger, primary_key=True, autoincrement=False),
        if_not_exists=True,
    )
    index("runtime_watches_process", "runtime_watches", ["process"])
    op.create_table(
        "runtime_news",
        sa.Column("id", ID, primary_key=True),
        sa.Column("process", sa.BigInteger, nullable=False),
        sa.Column("path", PATH, nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        if_not_exists=True,
    )

    _create_charges(op)

    # MariaDB rebuilds a table to add a column to it, once it has an index on a virtual one.
    index_comes_last = op.get_bind().dialect.name == "mysql"
    if not index_comes_last:
        _index_by_recency(op)

    new_columns: dict[str, dict[str, Any]] = {
        "runtime_turns": {
            "resume": PART,
            "options": TEXT,
            "deaths": sa.Integer,
            "wake_at": sa.BigInteger,
            "adopter": sa.BigInteger,
            "fit": TEXT,
            "replaces": sa.Integer,
            "burst_at": sa.BigInteger,
            "merged_into": sa.Integer,
            "awaits_user": sa.Boolean,
        },
        # After the turns, which is the order in which a query that joins the two locks them.
        "runtime_sessions": {"replaced": TEXT, "effects": sa.Integer, "reminders": TEXT},
        "runtime_processes": {"version": sa.Integer, "silence": sa.Double},
    }
    # Look first and alter last, since PostgreSQL locks an altered table until the commit.
    inspector = sa.inspect(op.get_bind())
    present = {
        (table, column["name"]) for table in new_columns for column in inspector.get_columns(table)
    }
    for table, columns in new_columns.items():
        for name, kind in columns.items():
            if (table, name) not in present:
                op.add_column(table, sa.Column(name, kind))
    if index_comes_last:
        _index_by_recency(op)


def _create_charges(op: Operations) -> None:
    def numbers(*names: str) -> list[sa.Column[int]]:
        return [sa.Column(name, sa.BigInteger, nullable=False) for name in names]

    op.create_table(
        "runtime_charges",
        sa.Column("path", PATH, primary_key=True),
        sa.Column("day", sa.String(10), nullable=False),
        *numbers("calls", "input_tokens", "output_tokens", "cached_tokens"),
        *numbers("estimated_input", "estimated_output"),
        sqlite_with_rowid=False,
        if_not_exists=True,
    )
    op.create_table(
        "runtime_counts",
        sa.Column("id", ID, primary_key=True),
        *numbers("process", "number"),
        sa.Column("data", TEXT, nullable=False),
        if_not_exists=True,
    )
    op.create_table(
        "runtime_last_batches",
        sa.Column("process", ID, primary_key=True, autoincrement=False),
        *numbers("number", "at"),
        if_not_exists=True,
    )
    op.create_table(
        "runtime_erasures",
        sa.Column("digest", ID, primary_key=True, autoincrement=False),
        *numbers("at"),
        if_not_exists=True,
    )


def _index_by_recency(op: Operations) -> None:
    table, dialect = "runtime_sessions", op.get_bind().dialect.name
    scope, conversation = recency.split_path(dialect)
    if dialect == "mysql":
        inspector = sa.inspect(op.get_bind())
        if inspector.has_index(table, recency.INDEX):
            return
        if all(column["name"] != "scope" for column in inspector.get_columns(table)):
            op.execute(
                f"ALTER TABLE {table} ADD scope VARBINARY(1539) AS ({scope}) VIRTUAL, "
                f"ADD conversation VARBINARY(512) AS ({conversation}) VIRTUAL"
            )
        scope, conversation = "scope", "conversation"
    elif dialect == "postgresql":
        # Building the index would let a writer begin, lock the turns, and then wait for us, while
        # we wait to alter the turns. This lock stops it at its first statement. Readers go on.
        op.execute(f"LOCK TABLE {table} IN EXCLUSIVE MODE")
    op.execute(
        f"CREATE INDEX {recency.INDEX} ON {table} ({scope}, updated_at DESC, {conversation})"
    )
