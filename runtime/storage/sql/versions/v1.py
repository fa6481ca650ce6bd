"""The first schema."""

import sqlalchemy as sa
from alembic.operations import Operations

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade(op: Operations) -> None:
    op.create_table(
        "runtime_messages",
        sa.Column("session_id", sa.BigInteger(), autoincrement=False),
        sa.Column("turn", sa.Integer(), autoincrement=False),
        sa.Column("seq", sa.Integer(), autoincrement=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("role", sa.String(length=16), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("parts", sa.Text(), nullable=True),
        sa.Column("metadata", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("session_id", "turn", "seq"),
    )
    op.create_table(
        "runtime_notices",
        sa.Column("id", _ID, nullable=False),
        sa.Column("process", sa.BigInteger(), nullable=False),
        sa.Column("path", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "runtime_processes",
        sa.Column("id", _ID, autoincrement=False),
        sa.Column("beat_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "runtime_schema",
        sa.Column("version", sa.Integer(), autoincrement=False),
        sa.PrimaryKeyConstraint("version"),
    )
    op.create_table(
        "runtime_sessions",
        sa.Column("id", _ID, autoincrement=False),
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("updated_at", sa.BigInteger(), nullable=False),
        sa.Column("title", sa.Text(), nullable=True),
        sa.Column("last_turn", sa.Integer(), nullable=False),
        sa.Column("head", sa.Integer(), nullable=False),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("cut", sa.Integer(), nullable=False),
        sa.Column("summary_in_use", sa.Integer(), nullable=False),
        sa.Column("latest_summary", sa.Integer(), nullable=False),
        sa.Column("input_tokens", sa.BigInteger(), nullable=False),
        sa.Column("output_tokens", sa.BigInteger(), nullable=False),
        sa.Column("cached_tokens", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "runtime_sessions_behind",
        "runtime_sessions",
        ["path"],
        unique=False,
        sqlite_where=sa.text("cut > latest_summary"),
    )
    op.create_index("runtime_sessions_path", "runtime_sessions", ["path"], unique=True)
    op.create_table(
        "runtime_summaries",
        sa.Column("session_id", sa.BigInteger(), autoincrement=False),
        sa.Column("slot", sa.String(length=16), nullable=False),
        sa.Column("through", sa.Integer(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("session_id", "slot"),
    )
    op.create_table(
        "runtime_turns",
        sa.Column("session_id", sa.BigInteger(), autoincrement=False),
        sa.Column("number", sa.Integer(), autoincrement=False),
        sa.Column("status", sa.String(length=16), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("process", sa.BigInteger(), nullable=True),
        sa.Column("run", sa.BigInteger(), nullable=True),
        sa.Column("cancel_requested", sa.Boolean(), nullable=False),
        sa.Column("request_id", sa.Text(), nullable=True),
        sa.Column("fingerprint", sa.LargeBinary(), nullable=True),
        sa.Column("refused", sa.Boolean(), nullable=False),
        sa.Column("finish_reason", sa.Text(), nullable=True),
        sa.Column("failure", sa.Text(), nullable=True),
        sa.Column("input_tokens", sa.BigInteger(), nullable=False),
        sa.Column("output_tokens", sa.BigInteger(), nullable=False),
        sa.Column("cached_tokens", sa.BigInteger(), nullable=False),
        sa.Column("metadata", sa.Text(), nullable=True),
        sa.CheckConstraint(
            "(status IN ('queued', 'running')) = (process IS NOT NULL)", name="runtime_turns_owned"
        ),
        sa.PrimaryKeyConstraint("session_id", "number"),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "runtime_turns_open",
        "runtime_turns",
        ["process"],
        unique=False,
        sqlite_where=sa.text("process IS NOT NULL"),
    )
    op.create_index(
        "runtime_turns_request",
        "runtime_turns",
        ["session_id", "request_id"],
        unique=True,
        sqlite_where=sa.text("request_id IS NOT NULL"),
    )
