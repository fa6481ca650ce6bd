"""The index that lists a scope's sessions, the most recently active first.

Its keys are a session's scope, its time and its conversation. The database derives the first and
the last from `path`, so the index is also right for rows that a process of format 1 writes.
"""

from sqlalchemy import ColumnElement, literal_column

from runtime.storage.sql.types import PATH

INDEX = "runtime_sessions_recent"


def split_path(dialect: str) -> tuple[str, str]:
    """SQL for a path up to and including its third separator, and for the rest.

    A query uses the index only if it spells these as the migration did, so they can never change.
    """
    find = {
        "sqlite": "instr({}, char(31))",
        "postgresql": "position(decode('1f', 'hex') in {})",
        "mysql": "instr({}, x'1f')",
    }[dialect]
    length = find.format("path")
    for _ in range(2):
        length = f"{length} + {find.format(f'substr(path, {length} + 1)')}"
    return f"substr(path, 1, {length})", f"substr(path, {length} + 1)"


def keys(dialect: str) -> tuple[ColumnElement[str], ColumnElement[str]]:
    """The scope and the conversation. MariaDB indexes no expressions, so it has virtual columns."""
    scope, conversation = ("scope", "conversation") if dialect == "mysql" else split_path(dialect)
    return literal_column(scope, PATH), literal_column(conversation, PATH)
