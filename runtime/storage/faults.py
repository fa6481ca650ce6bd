"""Keep a fault in one call to storage from reaching anything else."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, TypeVar

import anyio

from runtime.errors import SessionRuntimeError, StorageError
from runtime.storage.base import POLL_INTERVAL, Storage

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
                raise StorageError(f"Storage met an unexpected error: {error!r}.") from error
        return await anyio.sleep(POLL_INTERVAL)  # By its contract, that one cannot fail.

    return call
