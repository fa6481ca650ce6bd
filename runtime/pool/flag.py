"""Cancellation by files, which are all that an executor's process can be shown.

The worker marks its start and then looks for the flag. The pool raises the flag and then looks
for the mark. So on one machine, a cancelled call is either known to run or never does.
"""

import os
import secrets
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# A worker may hear late that its call was withdrawn, so the latest such flags stay up.
_lingering: deque["Flag"] = deque(maxlen=1024)


class Flag:
    def __init__(self) -> None:
        self._path = os.path.join(tempfile.gettempdir(), f"cancel-{secrets.token_hex(16)}")
        self._mark = f"{self._path}-running"

    @property
    def is_up(self) -> bool:
        return os.path.exists(self._path)

    @property
    def is_watched(self) -> bool:
        """Whether the call runs on this machine now."""
        return os.path.exists(self._mark)

    @contextmanager
    def watched(self) -> Iterator[None]:
        _create(self._mark)
        try:
            yield
        finally:
            _remove(self._mark)

    def put_up(self) -> None:
        _create(self._path)

    def take_down(self) -> None:
        _remove(self._path)
        _remove(self._mark)  # A worker that died has left it.

    def linger(self) -> None:
        weakref.finalize(self, _remove, self._path)
        _lingering.append(self)


def _create(path: str) -> None:
    with suppress(OSError), open(path, "x"):
        pass


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
