"""A result as one HTML file, with no script and no outside request."""

from collections.abc import Callable, Iterable, Mapping
from html import escape
from importlib.resources import files

from runtime.bench import tables
from runtime.bench.plots import plot, ticks
from runtime.bench.results import PERCENTILES, Result, Step
from runtime.bench.tables import LATENCIES, Table, duration, number, size

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_OVER_TIME: Mapping[str, tuple[str, Callable[[float], str]]] = {
    "turns_per_second": ("Turns a second", number),
    "first_token_p95": ("Time to first token, p95", duration),
    "open_turns": ("Open turns", number),
    "failed_so_far": ("Failed turns so far", number),
    "cpu_share": ("CPU of the bench process, of one core", "{:.0%}".format),
    "memory": ("Memory of the bench process", size),
}


def report(result: Result) -> str:
    step = result.shown
    tiles = (
        f'<div class="tile">{escape(each.name)}<b>{escape(str(each))}</b></div>'
        for each in tables.headline(step)
    )
    setup = (f"<dt>{escape(name)}</dt><dd>{escape(v)}</dd>" for name, v in result.setup.items())
    return _page(
        "Load benchmark",
        f"{result.started} · {tables.describe_load(step)}",
        _note(tables.verdict(result), "good" if result.passed else "bad"),
        *(_note(text, "bad") for text in step.checks.examples),
        _note(tables.sweep_finding(result), ""),
        *(_note(text, "warning") for text in tables.warnings(result)),
        f'<div class="tiles">{"".join(tiles)}</div>',
        *map(_table, tables.details(result)),
        _plots("Sweep", _sweep(result)),
        _plots("Percentiles", _percentiles({"": step})),
        _plots("Over time", _over_time({"": step})),
        f"<h2>Setup</h2><dl>{''.join(setup)}</dl>",
    )


def comparison_report(before: Result, after: Result) -> str:
    steps = {"Before": before.shown, "After": after.shown}
    return _page(
        "Two load benchmarks",
        f"Before: {before.started} · After: {after.started}",
        *map(_table, tables.comparison(before, after)),
        _plots("Percentiles", _percentiles(steps)),
        _plots("Over time", _over_time(steps)),
    )


def _page(title: str, about: str, *parts: str) -> str:
    style = files(__package__).joinpath("report.css").read_text("utf-8")
    body = "\n".join(filter(None, parts))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{title}</title><style>{style}</style></head>\n"
        f'<body><h1>{title}</h1><p class="about">{escape(about)}</p>\n{body}\n</body></html>\n'
    )


def _note(text: str | None, kind: str) -> str:
    return f'<p class="note {kind}">{escape(text)}</p>' if text else ""


def _table(table: Table) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = row("th", table.head) + "".join(row("td", cells) for cells in table.rows)
    return f'<div class="table"><table>{rows}</table></div>'


def _plots(title: str, figures: Iterable[str]) -> str:
    drawn = "".join(figures)
    return drawn and f'<h2>{title}</h2><div class="plots">{drawn}</div>'


def _sweep(result: Result) -> Iterable[str]:
    if result.latency_target is None:
        return
    steps = sorted(result.steps, key=lambda step: step.load.level)
    labels = {x: number(x) for x in ticks(steps[-1].load.level)}
    unit = steps[0].load.unit
    p95s = ((step.load.level, step.percentile("first_token", "95")) for step in steps)
    lines = {
        "p95": [(x, y) for x, y in p95s if y is not None],
        "Target": [(x, result.latency_target) for x in (0, max(labels))],
    }
    yield plot(f"First token, by {unit}", lines, labels, duration)
    done = [(step.load.level, step.turns_per_second) for step in steps]
    yield plot(f"Turns completed a second, by {unit}", {"": done}, labels, number)


def _percentiles(steps: Mapping[str, Step]) -> Iterable[str]:
    labels = {
        float(x): "max" if rank == "100" else f"p{rank}" for x, rank in enumerate(PERCENTILES)
    }
    for name, title in LATENCIES.items():
        lines = {
            label: [
                (x, y)
                for x, rank in enumerate(PERCENTILES)
                if (y := step.percentile(name, rank)) is not None
            ]
            for label, step in steps.items()
        }
        yield plot(title, lines, labels, duration)


def _over_time(steps: Mapping[str, Step]) -> Iterable[str]:
    labels = {x: f"{number(x)} s" for x in ticks(max(step.seconds for step in steps.values()))}
    for name, (title, form) in _OVER_TIME.items():
        lines = {
            label: [
                (each.at, y) for each in step.timeline if (y := getattr(each, name)) is not None
            ]
            for label, step in steps.items()
        }
        yield plot(title, lines, labels, form)
