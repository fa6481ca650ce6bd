"""The settings with which a runtime finishes the turns of processes that died or closed."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from runtime.errors import InvalidInputError
from runtime.storage.resume_writes import UNNAMED
from runtime.validation import check_count, takes_arguments
from runtime.values.keys import SessionKey, check_part


@dataclass(frozen=True, slots=True)
class Resume:
    """Pass this as `resume=` in place of `True`, to change a default.

    Args:
        name: It is stored with each turn, and only a runtime of that name adopts the turn. Apps
            that share a database need different names.
        context: `context(key, metadata)` rebuilds the `context` of a turn that this process
            carries on, since that is never stored. It can be async.
        on_resume: `on_resume(key, turn)` is called when this process has adopted a turn, so that
            it can deliver the reply. It can be async, and then runs beside the turn.
        max_attempts: A turn is given up once this many of its attempts have died.
    """

    name: str = "default"
    _: KW_ONLY
    context: Callable[[SessionKey, Mapping[str, Any]], Any] | None = None
    on_resume: Callable[[SessionKey, Any], Any] | None = None
    max_attempts: int = 3

    def __post_init__(self) -> None:
        if check_part("name", self.name) == UNNAMED:
            raise InvalidInputError(f"The name {UNNAMED!r} is reserved. Choose another.")
        for name, second in (("context", "metadata"), ("on_resume", "turn")):
            if (function := getattr(self, name)) is not None and not takes_arguments(function, 2):
                raise InvalidInputError(f"{name} must be a function of (key, {second}).")
        check_count("max_attempts", self.max_attempts or 0, 1)


def check_resume(resume: bool | Resume | None) -> Resume | None:
    if resume is None or isinstance(resume, Resume):
        return resume
    if not isinstance(resume, bool):
        raise InvalidInputError(f"resume must be True, False or a Resume, not {resume!r:.40}.")
    return Resume() if resume else None
