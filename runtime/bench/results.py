"""What a run found. This is also the JSON that is saved. Times are seconds, and sizes bytes."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from runtime import InvalidInputError
from runtime.bench.plan import Load

PERCENTILES = ("10", "25", "50", "75", "90", "95", "99", "99.9", "100")


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Distribution(_Part):
    count: int
    percentiles: dict[str, float]


class Checks(_Part):
    """`unread` counts the sessions whose history could not be read."""

    prompts: int = 0
    histories: int = 0
    unread: int = 0
    faults: dict[str, int] = {"crossed": 0, "lost": 0, "out_of_order": 0}
    examples: list[str] = []


class Sample(_Part):
    """The interval that ends `at` seconds into the load."""

    at: float
    turns_per_second: float
    failed_so_far: int
    open_turns: int
    first_token_p95: float | None
    cpu_share: float
    memory: int | None


class Step(_Part):
    """One load, from its first turn to its last. CPU, memory and disk are the target's."""

    load: Load
    seconds: float
    completed: int
    errors: dict[str, int]
    latencies: dict[str, Distribution]
    cpu: float | None
    memory_before: int | None
    memory_peak: int | None
    disk: int | None
    checks: Checks
    warnings: list[str]
    timeline: list[Sample]
    kept_target: bool | None = None

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    @property
    def turns_per_second(self) -> float:
        return self.completed / self.seconds if self.seconds else 0

    @property
    def is_sound(self) -> bool:
        return not self.checks.unread and not any(self.checks.faults.values())

    def percentile(self, name: str, rank: str) -> float | None:
        spread = self.latencies.get(name)
        return spread.percentiles.get(rank) if spread else None


class Result(_Part):
    version: Literal[1] = 1
    started: str
    setup: dict[str, str]
    latency_target: float | None
    interrupted: bool
    steps: list[Step] = Field(min_length=1)

    @property
    def best(self) -> Step | None:
        kept = (step for step in self.steps if step.kept_target)
        return max(kept, key=lambda step: step.load.level, default=None)

    @property
    def shown(self) -> Step:
        """The step to report in detail: one that failed a check, else the best, else the last."""
        unsound = (step for step in self.steps if not step.is_sound)
        return next(unsound, self.best or self.steps[-1])

    @property
    def is_sound(self) -> bool:
        return all(step.is_sound for step in self.steps)

    @property
    def passed(self) -> bool:
        if self.latency_target is None:
            return self.is_sound and self.shown.completed > 0
        return self.is_sound and self.best is not None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise InvalidInputError(
                f"{path} is missing or is not a result. Give a file that `bench --json` wrote."
            ) from None
