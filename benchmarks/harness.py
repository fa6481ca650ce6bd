"""Processes, loops and medians for the benchmarks."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
from contextlib import contextmanager
from itertools import count
from tempfile import TemporaryDirectory

import anyio

LOOPS = {
    "asyncio": ("asyncio", {}),
    "uvloop": ("asyncio", {"use_uvloop": True}),
    "trio": ("trio", {}),
}
STORAGES = ("sqlite", "postgresql", "mysql", "redis")


def parser(description, *, runs):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--loop", choices=LOOPS, default="asyncio")
    options.add_argument("--runs", type=int, default=runs)
    # These two make the process a contender, which prints one measurement as JSON.
    options.add_argument("--contender", help=argparse.SUPPRESS)
    options.add_argument("--url", help=argparse.SUPPRESS)
    return options


@contextmanager
def model_server(*options):
    """Run the scripted server in another process, and give its URL."""
    command = [sys.executable, "-m", "runtime.testing", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


@contextmanager
def databases_of(kind):
    """Give a function that makes an empty database and returns its URL, and the server's pid."""
    if kind == "sqlite":
        with TemporaryDirectory() as folder:
            numbers = count()
            yield lambda: f"sqlite:///{folder}/{next(numbers)}.db", None
    else:
        from tests import databases  # Its drivers would weigh on the other benchmarks' processes.

        with databases.running(kind) as server:
            yield server.new_database, server._process.pid


def measure(module, contender, url):
    """Run a contender in a fresh process, with this one's options."""
    command = [sys.executable, "-m", module, *sys.argv[1:], "--contender", contender, "--url", url]
    return json.loads(subprocess.check_output(command, timeout=300))


def contend(function, args, loop):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    backend, options = LOOPS[loop]
    print(json.dumps(anyio.run(function, args, backend=backend, backend_options=options)))


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
