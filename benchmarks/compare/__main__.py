"""Compare a streamed turn here, in a bare aiohttp loop, and in other frameworks."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.compare import report
from benchmarks.compare.contenders import CONTENDERS, QUIET, ROOT, python_of
from benchmarks.compare.plot import plot

_RUN_TIMEOUT = 600
# Past this many turns, the default memory would shorten the history, and the server refuse it.
_MAX_TURNS = 14


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parser():
    options = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = options.add_argument
    add(
        "--rows",
        nargs="+",
        choices=CONTENDERS,
        default=list(CONTENDERS),
        help="bare aiohttp is always run too",
    )
    add("--rounds", type=count, default=3, help="each runs every row once")
    add("--peer-rounds", type=count, default=1, help="how many of them run the frameworks too")
    add("--sessions", type=count, default=100)
    add("--earlier-turns", type=count, default=4, help="of each session, before the clock starts")
    add("--turns", type=count, default=2)
    add("--chunks", type=count, default=200)
    add("--chunk-delay", type=float, default=0.02, help="seconds between chunks")
    add("--loop", choices=["asyncio", "uvloop"], default="uvloop", help="for all but `trio-worker`")
    add(
        "--peer-transport",
        choices=["aiohttp", "default"],
        default="aiohttp",
        help="the HTTP client of the frameworks' `openai` package",
    )
    add("--json", metavar="FILE", help="write the settings and every run here, after each round")
    add("--plot", metavar="FILE", help="write an SVG bar plot here")
    return options


def make_certificate(folder):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=benchmark "
        "-keyout key -out certificate -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return {name: str(Path(folder, name)) for name in ("key", "certificate")}


def measure(python, settings):
    """Run a contender against a server of its own, and compare their records of each chunk."""
    env = os.environ | QUIET | {"SSL_CERT_FILE": settings["certificate"]}
    env.pop("SESSION_RUNTIME_FAST", None)  # The contender decides.
    piped = {"stdout": subprocess.PIPE, "text": True, "cwd": ROOT, "env": env}
    serve = [sys.executable, "-m", "benchmarks.compare.model", json.dumps(settings)]
    with subprocess.Popen(serve, stdin=subprocess.PIPE, **piped) as server:
        url = server.stdout.readline().strip() or sys.exit("The model server did not start.")
        command = [python, "-m", "benchmarks.compare.run", json.dumps(settings | {"url": url})]
        client = subprocess.run(command, timeout=_RUN_TIMEOUT, **piped)
        sent = json.loads(server.communicate()[0])
    if client.returncode:
        sys.exit(f"{settings['contender']} failed. Its error is above.")
    run = json.loads(client.stdout)
    delays = [
        (arrived_at - sent_at) * 1000
        for turn, times in run.pop("arrived").items()
        for sent_at, arrived_at in zip(sent[turn], times, strict=True)
    ]
    percentiles = statistics.quantiles(delays, n=100, method="inclusive")
    return run | {"p50_ms": percentiles[49], "p99_ms": percentiles[98]}


def run_round(number, pythons, settings, results):
    # Every other round runs backwards, so that a drift in speed favours nobody.
    for name in pythons if number % 2 else reversed(pythons):
        if CONTENDERS[name].is_peer and number > settings["peer_rounds"]:
            continue
        run = measure(pythons[name], settings | CONTENDERS[name].stream | {"contender": name})
        results[name].append(run)
        print(
            f"Round {number}, {name}: {run['loop_ms']:.2f} ms on the loop, {run['cpu_ms']:.2f} in "
            f"all, late by {run['p50_ms']:.1f} (p50) and {run['p99_ms']:.1f} (p99)",
            file=sys.stderr,
        )


def main():
    options = parser()
    args = options.parse_args()
    settings = dict(vars(args))
    for file in settings.pop("json"), settings.pop("plot"):
        if file and not Path(file).parent.is_dir():
            options.error(f"The folder of {file} does not exist.")
    if args.earlier_turns + args.turns > _MAX_TURNS:
        options.error(f"--earlier-turns and --turns must add up to {_MAX_TURNS} at most.")
    if args.chunks < 2:
        options.error("--chunks must be at least 2.")

    wanted = {*args.rows, *(CONTENDERS[name].base for name in args.rows)}
    pythons = {name: python_of(name) for name in CONTENDERS if name in wanted}
    results = {name: [] for name in pythons}
    machine = f"Python {platform.python_version()}, {platform.system()}, {os.cpu_count()} cores"
    record = {"machine": machine, "settings": settings, "results": results}
    with TemporaryDirectory() as folder:
        tls = make_certificate(folder)
        for number in range(1, args.rounds + 1):
            run_round(number, pythons, settings | tls, results)
            if args.json:
                Path(args.json).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    print(report.markdown(record))
    if args.plot:
        Path(args.plot).write_text(plot(record), encoding="utf-8")


if __name__ == "__main__":
    main()
