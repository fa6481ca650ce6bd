"""The charges of `memory://`. `Storage` says what each method does."""

from bisect import bisect_left, insort
from collections.abc import Sequence

from runtime.storage.charges import (
    CHARGES_PER_PAGE,
    ERASURE_LIFE,
    ChargePage,
    ChargeRange,
    ChargeRow,
    Spent,
    erased_ranges,
    erasure_digest,
    to_additions,
)
from runtime.values.charges import CountBatch, Figures


class MemoryCharges:
    def __init__(self) -> None:
        self._rows: dict[str, Figures] = {}
        self._paths: list[str] = []
        self._last_batches: dict[int, int] = {}
        self._erasures: dict[int, int] = {}

    def add(self, batch: CountBatch) -> None:
        if batch.number <= self._last_batches.get(batch.process, 0):
            return
        self._last_batches[batch.process] = batch.number
        for path, figures in to_additions(batch.counts, self._erasures).items():
            self._rows[path] = figures.plus(self._row(path))

    def _row(self, path: str) -> Figures:
        if (row := self._rows.get(path)) is None:
            insort(self._paths, path)
            row = self._rows[path] = Figures()
        return row

    def _bounds(self, wanted: ChargeRange) -> tuple[int, int]:
        return bisect_left(self._paths, wanted.low), bisect_left(self._paths, wanted.high)

    def page(self, wanted: ChargeRange) -> ChargePage:
        start, end = self._bounds(wanted)
        paths = self._paths[start : min(end, start + CHARGES_PER_PAGE)]
        rows = [(path, self._rows[path]) for path in paths if wanted.has_day_of(path)]
        return ChargePage(rows, wanted.after(paths[-1]) if start + len(paths) < end else None)

    def spent(self, process: int, wanted: ChargeRange) -> Spent:
        rows = (self._rows[path] for path in self._paths[slice(*self._bounds(wanted))])
        tokens = sum(row.input_tokens + row.output_tokens for row in rows)
        return Spent(tokens, self._last_batches.get(process, 0))

    def erase(self, owner: tuple[str, ...], at: int) -> None:
        self._erasures = {each: t for each, t in self._erasures.items() if t > at - ERASURE_LIFE}
        self._erasures[erasure_digest(owner)] = at
        for wanted in erased_ranges(owner):
            span = slice(*self._bounds(wanted))
            for path in self._paths[span]:
                del self._rows[path]
            del self._paths[span]

    def restore(self, rows: Sequence[ChargeRow]) -> None:
        for path, figures in rows:
            self._rows[path] = Figures._make(map(max, figures, self._row(path)))
