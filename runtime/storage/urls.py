"""Open the storage that a URL names."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager

import anyio

from runtime.errors import InvalidInputError, StorageError
from runtime.storage.addresses import REDIS_SCHEMES, split_scheme
from runtime.storage.base import Storage
from runtime.storage.in_memory import MemoryStorage


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise StorageError(
            f"This storage needs the extra '{extra}', and {error.name or 'its driver'} is missing. "
            f"Install session-runtime with it: pip install '.[{extra}]' in its folder."
        ) from None


def open_storage(url: str, *, create: bool = True) -> AbstractAsyncContextManager[Storage]:
    """Without `create`, a database that does not have our schema is refused, and left as it is.

    Drivers are imported here, since they are optional or slow to load.
    """
    scheme, rest = split_scheme(url)
    match scheme:
        case "memory" if not rest:
            return _open_memory()
        case "sqlite":
            from runtime.storage.sql.backend import open_sql
            from runtime.storage.sql.sqlite import Sqlite

            return open_sql(Sqlite(rest), create)
        case "postgresql" | "postgres":
            from runtime.storage.sql.backend import open_sql

            with needing("postgresql"):
                from runtime.storage.sql.postgresql import Postgresql
            return open_sql(Postgresql(rest), create)
        case "mysql" | "mariadb":
            from runtime.storage.sql.backend import open_sql

            with needing("mysql"):
                from runtime.storage.sql.mysql import Mysql
            return open_sql(Mysql(rest), create)
        case name if name in REDIS_SCHEMES:
            with needing("redis"):
                from runtime.storage.redis.backend import open_redis
            return open_redis(url, create)
    # The URL is not quoted: it may hold a password.
    raise InvalidInputError(
        "storage must be a URL such as 'sqlite:///chats.db', 'postgresql://...', 'mysql://...' or "
        "'redis://...'; or 'memory://', which keeps nothing."
    )


@asynccontextmanager
async def _open_memory() -> AsyncIterator[Storage]:
    await anyio.lowlevel.checkpoint()
    yield MemoryStorage()
