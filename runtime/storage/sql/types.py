"""Column types that give text back unchanged, and compare it exactly, on every database."""

from typing import Any

from sqlalchemy import BigInteger, Dialect, Integer, LargeBinary, Text, TypeDecorator
from sqlalchemy.dialects import mysql
from sqlalchemy.types import TypeEngine


class _Utf8(TypeDecorator[str]):
    """Text as bytes. PostgreSQL's text cannot hold NUL, and a collation would blur keys."""

    impl = LargeBinary
    cache_ok = True

    def __init__(self, max_bytes: int | None) -> None:
        super().__init__()
        self.max_bytes = max_bytes

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        if dialect.name != "mysql":
            return LargeBinary()
        return mysql.VARBINARY(self.max_bytes) if self.max_bytes else mysql.LONGBLOB()

    def process_bind_param(self, value: str | None, dialect: Dialect) -> bytes | None:
        return None if value is None else value.encode()

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> str | None:
        return None if value is None else value.decode()


def _text(max_bytes: int | None = None) -> TypeEngine[str]:
    return Text().with_variant(_Utf8(max_bytes), "postgresql", "mysql")


# On SQLite only a column of type INTEGER can be the row id.
ID = BigInteger().with_variant(Integer(), "sqlite")
TEXT = _text()
BYTES = LargeBinary().with_variant(mysql.LONGBLOB(), "mysql")
# 128 characters of four bytes each, and four such parts with their separators.
PART = _text(512)
PATH = _text(4 * 512 + 3)
