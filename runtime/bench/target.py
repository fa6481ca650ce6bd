"""What a load is aimed at."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from runtime.bench.checks import Transcript


class TargetError(Exception):
    """A call failed. `kind` is what it is counted under."""

    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self.kind = kind


class ResourceUse(NamedTuple):
    """Seconds of CPU so far, and bytes in use now. A field is None if it is not known."""

    cpu: float | None = None
    memory: int | None = None
    disk: int | None = None


class Target(Protocol):
    """Its calls raise TargetError."""

    shares_process: bool

    async def ask(
        self,
        own: Transcript,
        text: str,
        on_text: Callable[[str], None],
        on_restart: Callable[[], None],
    ) -> float | None:
        """Take a turn, and add it to `own.accepted` once its question is stored.

        `on_restart` is called when a new attempt takes back the text that `on_text` was given.
        Returns the `time.monotonic()` at which the model was called, if that is known.
        """

    async def history(self, own: Transcript) -> list[tuple[str, str]]:
        """Roles and texts, oldest first."""

    async def delete(self, own: Transcript) -> None: ...

    async def resource_use(self) -> ResourceUse: ...
