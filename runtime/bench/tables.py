"""A result in words and rows, for the terminal and the report alike."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from runtime.bench.results import Result, Step

LATENCIES = {
    "queued": "Time queued",
    "first_token": "Time to first token",
    "gap": "Gap between tokens",
    "turn": "Whole turn",
}
_RANKS = ("50", "90", "95", "99", "100")
_UNKNOWN = "n/a"


class Table(NamedTuple):
    """The first cell of `head` is the table's title."""

    head: list[str]
    rows: list[list[str]]


class Figure(NamedTuple):
    name: str
    value: float | None
    form: Callable[[float | None], str]

    def __str__(self) -> str:
        return self.form(self.value)


def number(value: float | None) -> str:
    if value is None:
        return _UNKNOWN
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return _UNKNOWN
    return f"{number(seconds)} s" if seconds >= 1 else f"{number(seconds * 1000)} ms"


def size(count: float | None) -> str:
    if count is None:
        return _UNKNOWN
    unit, scale = ("MB", 1e6) if count >= 1e6 else ("KB", 1e3) if count >= 1e3 else ("B", 1)
    return f"{number(count / scale)} {unit}"


def headline(step: Step) -> list[Figure]:
    def each_turn(total: float | None) -> float | None:
        turns = step.completed + step.failed
        return total / turns if total is not None and turns else None

    return [
        Figure("Turns a second", step.turns_per_second, number),
        Figure("First token, p95", step.percentile("first_token", "95"), duration),
        Figure("Failed turns", step.failed, number),
        Figure("CPU a turn", each_turn(step.cpu), duration),
        Figure("Peak memory", step.memory_peak, size),
        Figure("Disk a turn", each_turn(step.disk or None), size),
    ]


def describe_load(step: Step) -> str:
    load = step.load
    return (
        f"{load.sessions:,} sessions completed {step.completed:,} turns in "
        f"{duration(step.seconds)}, at a load of {number(load.level)} {load.unit}."
    )


def verdict(result: Result) -> str:
    checks = [step.checks for step in result.steps]
    faults = ", ".join(
        f"{sum(each.faults.get(kind, 0) for each in checks)} {kind.replace('_', ' ')}"
        for kind in checks[0].faults
    )
    prompts, histories = sum(c.prompts for c in checks), sum(c.histories for c in checks)
    text = f"{prompts:,} prompts and {histories:,} histories checked; {faults}."
    if unread := sum(each.unread for each in checks):
        text += f" {unread:,} histories could not be read."
    if result.interrupted and result.is_sound:
        return f"INTERRUPTED: {text}"
    if result.is_sound and not result.passed:
        cause = "No load kept the target" if result.shown.completed else "No turn completed"
        text = f"{cause}. {text}"
    return f"{'OK' if result.passed else 'FAILED'}: {text}"


def sweep_finding(result: Result) -> str | None:
    if result.latency_target is None:
        return None
    target = f"the first token within {duration(result.latency_target)} at p95"
    last = result.steps[-1]
    stop = ""
    if last.kept_target is None:
        cause = "was interrupted" if last.is_sound else "stopped on a failed check"
        stop = f"The sweep {cause} at {number(last.load.level)} {last.load.unit}"
        stop += ", so the limit is not known."
    if (best := result.best) is None:
        return stop or f"No load that was tried kept {target}."
    text = f"The highest load that kept {target} is {number(best.load.level)} {best.load.unit}."
    if stop:
        return f"{text} {stop}"
    missed = any(step.kept_target is False for step in result.steps)
    return text if missed else f"{text} No load missed it, so the limit is higher."


def warnings(result: Result) -> list[str]:
    """Of a sweep, the lowest step that missed matters too: it is what set the limit."""
    missed = (step for step in result.steps if step.kept_target is False)
    limit = min(missed, key=lambda step: step.load.level, default=result.shown)
    if limit is result.shown:
        return limit.warnings
    where = f"At {number(limit.load.level)} {limit.load.unit}"
    return [*result.shown.warnings, *(f"{where}: {text}" for text in limit.warnings)]


def details(result: Result) -> Iterator[Table]:
    step = result.shown
    if result.latency_target is not None:
        outcomes = {True: "kept", False: "missed", None: "stopped"}
        yield Table(
            [
                "Rate offered" if step.load.rate else "Concurrency",
                *(each.name for each in headline(step)[:4]),
                "Target",
            ],
            [
                [number(each.load.level), *map(str, headline(each)[:4]), outcomes[each.kept_target]]
                for each in sorted(result.steps, key=lambda each: each.load.level)
            ],
        )
    yield Table(
        ["Latency", *(f"p{rank}" for rank in _RANKS[:-1]), "max"],
        [
            [title, *(duration(step.percentile(name, rank)) for rank in _RANKS)]
            for name, title in LATENCIES.items()
        ],
    )
    if step.errors:
        yield Table(["Error", "Turns"], [[kind, f"{n:,}"] for kind, n in step.errors.items()])


def comparison(before: Result, after: Result) -> Iterator[Table]:
    def figures(step: Step) -> list[Figure]:
        return headline(step) + [
            Figure(f"{title}, p{rank}", step.percentile(name, rank), duration)
            for name, title in LATENCIES.items()
            for rank in ("50", "99")
        ]

    def setup(result: Result) -> dict[str, str]:
        load = result.shown.load
        return result.setup | {
            "Load": f"{number(load.level)} {load.unit}",
            "Sessions": f"{load.sessions:,}",
            "Verdict": verdict(result).partition(":")[0],
        }

    rows = []
    for old, new in zip(figures(before.shown), figures(after.shown), strict=True):
        change = f"{new.value / old.value - 1:+.0%}" if old.value and new.value is not None else ""
        rows.append([old.name, str(old), str(new), change])
    yield Table(["Figure", "Before", "After", "Change"], rows)
    first, second = setup(before), setup(after)
    pairs = ([name, first.get(name, ""), second.get(name, "")] for name in first | second)
    if differing := [row for row in pairs if row[1] != row[2]]:
        yield Table(["What differs", "Before", "After"], differing)
