"""Keep a fault in one call to storage, or in one session's rows, from reaching anything else."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar

import anyio

from runtime.errors import SessionRuntimeError
from runtime.storage.base import POLL_INTERVAL, Storage, UnexpectedStorageError, damaged
from runtime.storage.encoding import UNDECODABLE
from runtime.values.keys import SessionKey

logger = logging.getLogger("runtime")

S = TypeVar("S", bound=Storage)


def raises_only_storage_errors(storage: type[S]) -> type[S]:
    """Turn any unexpected exception, such as a thread that cannot start, into a `StorageError`.

    The runtime's long-lived tasks survive a `StorageError`. Anything else would end the runtime.
    """
    for name, method in list(vars(storage).items()):
        if inspect.iscoroutinefunction(method) and hasattr(Storage, name):
            setattr(storage, name, _translating(method))
    return storage


def _translating(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    @wraps(method)
    async def call(*args: Any, **options: Any) -> Any:
        try:
            return await method(*args, **options)
        except SessionRuntimeError:
            raise
        except Exception as error:
            logger.exception("Storage met an unexpected error in %s", method.__name__)
            if method.__name__ != "wait_for_notice":
                raise UnexpectedStorageError(
                    f"Storage met an unexpected error: {error!r}."
                ) from error
        return await anyio.sleep(POLL_INTERVAL)  # By its contract, that one cannot fail.

    return call


def is_undecodable(error: Exception) -> bool:
    """Whether it came from a row's content, and not from the database or the connection."""
    # SQLite's driver decodes text by itself, and has no class for this error.
    return isinstance(error, UNDECODABLE) or "Could not decode to UTF-8" in str(error)


@contextmanager
def decoding(session: SessionKey | int) -> Iterator[None]:
    """Report a row that cannot be decoded as damage to `session`, a key or an id."""
    try:
        yield
    except Exception as error:
        if not is_undecodable(error):
            raise
        raise damaged(session, "some of its rows cannot be read") from None
