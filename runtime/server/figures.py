"""One worker's figures, their sum, and the folder through which a server's workers share them.

Each worker locks the first free *place* in the folder, and keeps replacing that place's file. A
worker that takes a dead one's place goes on from its totals, so the folder does not grow with
restarts and no total is lost.

A sum must never go down, or Prometheus takes it for a restart. So a worker writes its own file
before it answers, and any later answer includes at least what this one did.
"""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

from filelock import lock_descriptor
from prometheus_client.core import Metric
from pydantic import BaseModel, ValidationError

log = logging.getLogger("runtime.server")

# A worker whose file is older than this is taken for dead, and only its totals count.
_MAX_AGE = 5.0


class Family(BaseModel):
    """A Prometheus metric. Each sample is a name, labels and a value."""

    name: str
    type: str
    text: str
    samples: list[tuple[str, dict[str, str], float]]

    @classmethod
    def of(cls, metric: Metric) -> Self:
        samples = [(each.name, each.labels, each.value) for each in metric.samples]
        return cls.model_construct(
            name=metric.name, type=metric.type, text=metric.documentation, samples=samples
        )


class Figures(BaseModel):
    """What some workers have counted, and their load now. Times are in seconds."""

    at: float = 0.0
    workers: int = 0
    families: list[Family] = []
    # By the tenant's own name, which the metrics may have only as "(other)".
    running: dict[str, int] = {}
    waiting: dict[str, int] = {}
    first_text: list[float] = []
    duration: list[float] = []

    def totals(self) -> "Figures":
        """What still counts when the workers have gone."""
        return Figures(families=[each for each in self.families if each.type != "gauge"])

    def by_label(self, name: str, label: str) -> dict[str, int]:
        """Sum the samples with this name for each value of one label."""
        sums: Counter[str] = Counter()
        for family in self.families:
            for sample, labels, value in family.samples if name.startswith(family.name) else ():
                if sample == name:
                    sums[labels.get(label, "")] += int(value)
        return dict(sums)

    def value(self, name: str) -> int:
        return sum(self.by_label(name, "").values())

    def collect(self) -> Iterator[Metric]:
        """This makes it a collector, which prometheus_client can render."""
        for family in self.families:
            metric = Metric(family.name, family.text, family.type)
            for name, labels, value in family.samples:
                metric.add_sample(name, labels, value)
            yield metric


def add_up(parts: Sequence[Figures]) -> Figures:
    if len(parts) == 1:
        return parts[0]
    by_name: dict[str, list[Family]] = {}
    for family in (family for part in parts for family in part.families):
        by_name.setdefault(family.name, []).append(family)
    return Figures.model_construct(
        at=max(part.at for part in parts),
        workers=sum(part.workers for part in parts),
        families=[_add_families(same) for same in by_name.values()],
        running=_add_counts(part.running for part in parts),
        waiting=_add_counts(part.waiting for part in parts),
        first_text=[seconds for part in parts for seconds in part.first_text],
        duration=[seconds for part in parts for seconds in part.duration],
    )


def _add_counts(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total)


def _add_families(same: Sequence[Family]) -> Family:
    values: dict[tuple[str, tuple[tuple[str, str], ...]], float] = {}
    for name, labels, value in (sample for family in same for sample in family.samples):
        key = name, tuple(sorted(labels.items()))
        if name.endswith("_created"):  # It is the time of a series' first count.
            values[key] = min(values.get(key, value), value)
        else:
            values[key] = values.get(key, 0) + value
    samples = [(name, dict(labels), value) for (name, labels), value in values.items()]
    return same[0].model_copy(update={"samples": samples})


class Place:
    """One worker's place in the folder. Its methods block, and only one may run at a time."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for number in count():
            lock = os.open(folder / f"worker-{number}.lock", os.O_RDWR | os.O_CREAT, 0o600)
            if lock_descriptor(lock, blocking=False):
                break
            os.close(lock)
        self._lock = lock
        self._path = folder / f"worker-{number}.json"
        self._is_failing = False
        # The last reading of each other place. It stands while the file cannot be read.
        self._others: dict[Path, Figures] = {}
        self.inherited = (_read(self._path) or Figures()).totals()

    def write(self, figures: Figures) -> None:
        draft = self._path.with_suffix(".tmp")
        try:
            draft.write_text(figures.model_dump_json(), "utf-8")
            draft.replace(self._path)
        except OSError as error:
            if not self._is_failing:
                log.warning("Other workers cannot see this one's figures: %s", error)
            self._is_failing = True
        else:
            self._is_failing = False

    def exchange(self, own: Figures) -> Figures:
        """Write `own`, and return the figures of all workers."""
        self.write(own)
        with suppress(OSError):
            for path in self._path.parent.glob("worker-*.json"):
                if path != self._path and (figures := _read(path)) is not None:
                    self._others[path] = figures
        others, oldest = self._others.values(), time.time() - _MAX_AGE
        return add_up([own, *(each if each.at > oldest else each.totals() for each in others)])

    def leave(self, totals: Figures) -> None:
        self.write(totals)
        os.close(self._lock)


def _read(path: Path) -> Figures | None:
    with suppress(OSError, ValidationError):
        return Figures.model_validate_json(path.read_bytes())
    return None
