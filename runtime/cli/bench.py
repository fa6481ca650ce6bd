"""`bench`: put many sessions through a runtime, check them, and report how it held up."""

import logging
import signal
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from runtime.bench import tables
from runtime.bench.plan import Load
from runtime.bench.report import comparison_report, report
from runtime.bench.results import Result
from runtime.bench.run import run_plan
from runtime.cli.bench_plan import check_options, make_plan
from runtime.cli.terminal import one_line, open_console


class _Watcher:
    """A bar for each load."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._load: Load | None = None
        self.stopped = False

    def show(self, load: Load, completed: int, failed: int, note: str) -> None:
        if load is not self._load:
            self._load, name = load, f"{tables.number(load.level)} {load.unit}"
            self._bar = self._progress.add_task(name, total=load.sessions * load.turns, note="")
        note = f"{failed} failed, {note}"
        self._progress.update(self._bar, completed=completed + failed, note=note)


def run(args: Namespace) -> int:
    check_options(args)
    console = open_console()
    if args.compare:
        before, after = map(Result.read, args.compare)
        if args.html:
            args.html.write_text(comparison_report(before, after), "utf-8")
        _print_tables(console, tables.comparison(before, after))
        return 0
    plan = make_plan(args)
    with _watching() as watcher:
        result = run_plan(plan, watcher)
    try:
        if args.json:
            args.json.write_text(result.model_dump_json(indent=1), "utf-8")
        if args.html:
            args.html.write_text(report(result), "utf-8")
    finally:
        _print_result(console, result)
    if result.interrupted and result.is_sound:
        return 130
    return 0 if result.passed else 1


@contextmanager
def _watching() -> Iterator[_Watcher]:
    """Show progress, and let a first Ctrl-C end the load in good order."""
    console = open_console(stderr=True)
    progress = Progress(
        TextColumn("{task.description}"),
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}"),
        console=console,
        refresh_per_second=4,  # Drawing counts toward the CPU of a turn.
        transient=True,
        disable=not console.is_terminal,
    )
    watcher = _Watcher(progress)

    def stop(number: int, frame: object) -> None:
        watcher.stopped = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    logger = logging.getLogger("runtime")
    level, handler = logger.level, signal.signal(signal.SIGINT, stop)
    logger.setLevel(logging.ERROR)  # Failed turns are counted, and need no line each.
    try:
        with progress:
            yield watcher
    finally:
        logger.setLevel(level)
        signal.signal(signal.SIGINT, handler)


def _print_result(console: Console, result: Result) -> None:
    def say(text: str, style: str = "") -> None:
        console.print(one_line(text), style=style, soft_wrap=True)

    step = result.shown
    say(tables.describe_load(step))
    figures = tables.headline(step)
    summary = tables.Table(["Figure", "Value"], [[each.name, str(each)] for each in figures])
    _print_tables(console, [summary, *tables.details(result)])
    if finding := tables.sweep_finding(result):
        say(finding, "bold")
    for warning in tables.warnings(result):
        say(f"warning: {warning}", "yellow")
    for example in step.checks.examples:
        say(example, "red")
    say(tables.verdict(result), "bold green" if result.passed else "bold red")


def _print_tables(console: Console, found: Iterable[tables.Table]) -> None:
    for (title, *others), rows in found:
        columns = (Column(name, justify="right") for name in others)
        table = Table(title, *columns, box=box.ROUNDED)
        for row in rows:
            table.add_row(*map(one_line, row))
        console.print(table)
