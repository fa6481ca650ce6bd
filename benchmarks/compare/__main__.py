"""Compare the CPU of a streamed turn here, in a bare aiohttp loop, and in three frameworks."""

import argparse
import json
import os
import platform
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from benchmarks.compare import report
from benchmarks.compare.contenders import CONTENDERS, QUIET, ROOT, python_of
from benchmarks.compare.plot import plot

_RUN_TIMEOUT = 600


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parser():
    options = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = options.add_argument
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--runs", type=count, default=5, help="rounds; each runs every contender once")
    add("--sessions", type=count, default=100)
    add("--turns", type=count, default=5)
    add("--chunks", type=count, default=50)
    add("--chunk-delay", type=float, default=0.002, help="seconds between chunks")
    add("--loop", choices=["asyncio", "uvloop"], default="asyncio", help="for all but `trio`")
    add(
        "--peer-transport",
        choices=["aiohttp", "default"],
        default="aiohttp",
        help="the HTTP client of the frameworks' `openai` package",
    )
    add("--markdown", metavar="FILE", help="write the table here too")
    add("--json", metavar="FILE", help="write the settings and every run here")
    add("--plot", metavar="FILE", help="write an SVG bar plot here")
    return options


@contextmanager
def model_server(settings):
    command = [sys.executable, "-m", "benchmarks.compare.model", json.dumps(settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            yield process.stdout.readline().strip() or sys.exit("The model server did not start.")
        finally:
            process.terminate()


def measure(python, settings):
    command = [python, "-m", "benchmarks.compare.run", json.dumps(settings)]
    env = os.environ | QUIET
    env.pop("SESSION_RUNTIME_FAST", None)  # The contender decides.
    run = subprocess.run(command, stdout=subprocess.PIPE, cwd=ROOT, env=env, timeout=_RUN_TIMEOUT)
    if run.returncode:
        sys.exit(f"{settings['contender']} failed. Its error is above.")
    return json.loads(run.stdout)


def compare(args, settings):
    pythons = {name: python_of(name, args.loop) for name in args.contenders}
    results = {name: [] for name in pythons}
    with model_server(settings) as url:
        for number in range(1, args.runs + 1):
            # Every other round runs backwards, so that a drift in speed favours nobody.
            for name in pythons if number % 2 else reversed(pythons):
                run = measure(pythons[name], settings | {"contender": name, "url": url})
                results[name].append(run)
                print(f"Round {number}, {name}: {run['cpu_ms']:.2f} ms", file=sys.stderr)
    return results


def main():
    options = parser()
    args = options.parse_args()
    settings = dict(vars(args))
    files = {kind: settings.pop(kind) for kind in ("markdown", "json", "plot")}
    for file in filter(None, files.values()):
        if not Path(file).parent.is_dir():
            options.error(f"The folder of {file} does not exist.")

    results = compare(args, settings)
    machine = f"Python {platform.python_version()}, {platform.system()}, {os.cpu_count()} cores"
    caption = f"Median (least to most) of {args.runs} run(s) on {args.loop}. {machine}."
    record = {"machine": machine, "settings": settings, "results": results}
    texts = {
        "markdown": f"{caption}\n\n{report.table(results)}\n\n{report.versions(results)}\n",
        "json": json.dumps(record, indent=2) + "\n",
        "plot": plot(results, args),
    }
    print(texts["markdown"], end="")
    for kind, file in files.items():
        if file:
            Path(file).write_text(texts[kind], encoding="utf-8")


if __name__ == "__main__":
    main()
