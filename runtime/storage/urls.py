"""Open the storage that a URL names."""

from runtime.storage.base import Storage
from runtime.storage.in_memory import MemoryStorage
from runtime.values.errors import InvalidInputError


async def open_storage(url: str) -> Storage:
    scheme, separator, rest = url.partition("://") if isinstance(url, str) else ("", "", "")
    if separator and scheme == "memory" and not rest:
        return MemoryStorage()
    if separator and scheme == "sqlite":
        # Imported here, since SQLAlchemy takes a good part of a second to load.
        from runtime.storage.sql.backend import SqlStorage
        from runtime.storage.sql.sqlite import Sqlite

        return await SqlStorage.open(Sqlite(rest))
    # The URL is not quoted: it may hold a password.
    raise InvalidInputError(
        "storage must be a URL such as 'sqlite:///chats.db', or 'memory://', which keeps nothing."
    )
