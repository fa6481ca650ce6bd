"""Keep our requests out of httpcore's debug log, which quotes headers and proxy passwords."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_ours = ContextVar("is_ours", default=False)

for _name in ("httpcore.http11", "httpcore.socks"):
    logging.getLogger(_name).addFilter(lambda record: not _is_ours.get())


@contextmanager
def untraced() -> Iterator[None]:
    """The application's own use of httpcore is logged as before."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)
