"""Tiny runs of the command."""

import json

from runtime.cli import main

QUICK = ["--chunks", "4", "--delay", "0", "--chunk-delay", "0"]


def bench(folder, *options, sessions=3, turns=3, script=QUICK):
    """Return the exit status and the saved result."""
    path = folder / "result.json"
    sizes = ["--sessions", sessions, "--turns", turns]
    status = main(["bench", *map(str, [*sizes, *script, *options, "--json", path])])
    return status, json.loads(path.read_text())


def faults(result):
    return {kind for step in result["steps"] for kind, n in step["checks"]["faults"].items() if n}
