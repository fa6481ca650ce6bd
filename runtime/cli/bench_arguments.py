"""The options of `bench`."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from runtime.cli.model_arguments import add_model

# The parser leaves these as None, so that one given where it has no effect can be refused.
DEFAULTS = {
    "sessions": 100,
    "turns": 5,
    "tenants": 4,
    "think": 0,
    "message_chars": 200,
    "chunks": 50,
    "delay": 0.1,
    "chunk_delay": 0.02,
    "faults": 0,
    "tool_rounds": 0,
    "max_concurrency": 256,
    "call_workers": 0,
    "loop": "asyncio",
}


def _between(kind: type[float], low: float, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= (value := kind(text)) <= high and math.isfinite(value):
                return value
        except (ValueError, OverflowError):
            pass
        span = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise ArgumentTypeError(f"Give a {'whole ' if kind is int else ''}number, {span}.")

    return parse


def add_bench(bench: ArgumentParser) -> None:
    count, seconds = _between(int, 1), _between(float, 0)
    groups: dict[str, list[tuple[str, Callable[[str], object], str, str]]] = {
        "the load": [
            ("sessions", count, "N", "in all"),
            ("turns", count, "N", "of each session"),
            ("tenants", count, "N", "that share the sessions"),
            ("message-chars", _between(int, 1, 2**20), "N", "of each question"),
            ("concurrency", count, "N", "sessions at once; default: all"),
            ("think", seconds, "SECONDS", "the mean pause before a turn"),
            ("rate", _between(float, 0.001), "N", "start this many turns a second, come what may"),
            ("sweep", _between(float, 1e-6), "SECONDS", "find the most load with this p95 wait"),
            ("max-load", count, "N", "where a sweep stops; default: 32 times its start"),
        ],
        "the scripted model": [
            ("chunks", count, "N", "of each reply; with --model, its cap in tokens"),
            ("delay", seconds, "SECONDS", "before the first chunk"),
            ("chunk-delay", seconds, "SECONDS", "between chunks"),
            ("faults", _between(float, 0, 1), "SHARE", "of calls that are refused or cut short"),
            ("tool-rounds", _between(int, 0, 100), "N", "tool calls before each reply"),
            ("window", count, "N", "the size of the agent's SlidingWindow; default: it has none"),
        ],
        "the embedded runtime": [
            ("storage", str, "URL", "default: a temporary SQLite file"),
            ("max-concurrency", count, "N", "model calls at once"),
            ("call-workers", _between(int, 0), "N", "processes that run the model calls"),
        ],
        "a running `serve`": [
            ("url", str, "URL", "such as http://127.0.0.1:8000"),
            ("model-port", _between(int, 1, 65535), "PORT", "run the scripted model here for it"),
            ("tool", str, "NAME", "the app's tool that --tool-rounds calls"),
            ("tool-arguments", str, "JSON", "of those calls; default: {}"),
        ],
        "output": [
            ("json", Path, "FILE", "save the result"),
            ("html", Path, "FILE", "write a report with plots"),
        ],
    }
    added = {title: bench.add_argument_group(title) for title in groups}
    for title, options in groups.items():
        for name, kind, metavar, about in options:
            default = DEFAULTS.get(name.replace("-", "_"))
            text = about if default is None else f"{about}; default: {default}"
            added[title].add_argument(f"--{name}", type=kind, metavar=metavar, help=text)
    add_model(added["the embedded runtime"], required=False)
    bench.add_argument("--loop", choices=("asyncio", "uvloop", "trio"), help="default: asyncio")
    bench.add_argument(
        "--header",
        action="append",
        metavar="'NAME: VALUE'",
        help="add it to each request to --url, or to --model; can be repeated",
    )
    added["a running `serve`"].add_argument(
        "--key", action="append", help="one for each tenant; default: SESSION_RUNTIME_BENCH_KEY"
    )
    added["output"].add_argument(
        "--compare", type=Path, nargs=2, metavar=("BEFORE", "AFTER"), help="two saved results"
    )
