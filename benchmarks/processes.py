"""Turns a second, CPU and database round trips a turn, with 1, 2 and 4 processes."""

import multiprocessing
import socket
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
import psutil
from sqlalchemy import Engine, event

from benchmarks import harness
from runtime import Agent, open_runtime
from runtime.storage.sql import pipeline
from runtime.testing import ScriptedModel
from tests import databases

PROCESSES = (1, 2, 4)
QUESTION, REPLY = "Where is my order?", "It left the warehouse today."


class Meter:
    """What all processes share: a count of round trips, and a line to start and stop at."""

    def __init__(self, context):
        self.trips = context.Value("q")
        self.lines = {count: context.Barrier(count + 1, timeout=120) for count in PROCESSES}

    def count(self, *_):
        with self.trips.get_lock():
            self.trips.value += 1


@contextmanager
def counting_proxy(port, meter):
    """Give a port that leads to `port`. A trip is an answer that follows a request."""

    def pipe(source, sink, on_data):
        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(1 << 18):
                on_data()
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def relay(client):
        def answered():
            if asked.is_set():
                asked.clear()
                meter.count()

        asked = threading.Event()
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            answers = threading.Thread(target=pipe, args=(server, client, answered), daemon=True)
            answers.start()
            pipe(client, server, asked.set)
            answers.join()

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=listener.accept()[:1], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # Closing alone would not end `accept`.


def join(shared):
    global meter
    meter = shared

    def count_on_sqlite(connection, *_):
        if connection.dialect.name == "sqlite":
            meter.count()

    for name in ("before_cursor_execute", "commit"):
        event.listen(Engine, name, count_on_sqlite)

    # A commit's own statements go past SQLAlchemy, and each asks for the driver once.
    def counted_driver(connection, driver=pipeline.sqlite_driver):
        meter.count()
        return driver(connection)

    pipeline.sqlite_driver = counted_driver


def open_chats(url):
    return open_runtime(Agent(ScriptedModel(REPLY, record=False)), storage=url)


async def fill(url, user, sessions, messages):
    pair = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": REPLY}]
    async with open_chats(url) as rt, anyio.create_task_group() as tasks:
        for name in range(sessions):
            tasks.start_soon(
                rt.scope("bench", user).session(str(name)).append, pair * (messages // 2)
            )


async def converse(url, user, processes, phases):
    """Return the CPU seconds of each phase, which is a number of sessions and of turns."""

    async def talk(name, turns):
        for _ in range(turns):
            if (await rt.scope("bench", user).session(str(name)).send(QUESTION)).text != REPLY:
                raise AssertionError("A reply was not whole.")

    spent, line = [], meter.lines[processes]
    async with open_chats(url) as rt:
        await talk(0, 1)  # Connecting is not the cost of a turn.
        for sessions, turns in phases:
            await anyio.to_thread.run_sync(line.wait)
            began = time.process_time()
            async with anyio.create_task_group() as tasks:
                for name in range(sessions):
                    tasks.start_soon(talk, name, turns)
            spent.append(time.process_time() - began)
            await anyio.to_thread.run_sync(line.wait)
    return spent


def on_loop(loop, function, *arguments):
    backend, options = harness.LOOPS[loop]
    return anyio.run(function, *arguments, backend=backend, backend_options=options)


def cpu_of(server):
    """Children that have ended are in their parent's count."""
    if server is None:
        return 0
    total, root = 0, psutil.Process(server._process.pid)
    for process in (root, *root.children()):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def measure(args, pool, meter, url, server, processes, history):
    def read():
        return time.perf_counter(), meter.trips.value, cpu_of(server)

    phases = [(1, 3 * args.turns), (args.sessions, args.turns)]
    jobs = [
        pool.submit(on_loop, args.loop, converse, url, f"{history}-{n}", processes, phases)
        for n in range(processes)
    ]
    line, rows = meter.lines[processes], []
    for sessions, turns in phases:
        while line.n_waiting < processes and not any(job.done() for job in jobs):
            time.sleep(0.005)
        before = read()
        line.wait()
        line.wait()
        total = processes * sessions * turns
        rows.append([(end - start) / total for start, end in zip(before, read(), strict=True)])
    figures = []
    for phase, (wall, trips, database) in enumerate(rows):
        sessions, turns = phases[phase]
        cpu = statistics.mean(job.result()[phase] for job in jobs) / (sessions * turns)
        figures += 1 / wall, cpu * 1000, database * 1000, trips
    return figures


def run_kind(args, pool, meter, kind):
    with ExitStack() as stack:
        if kind == "sqlite":
            folder = Path(stack.enter_context(TemporaryDirectory()))
            server, url = None, f"sqlite:///{folder}/bench.db"
        else:
            server = stack.enter_context(databases.running(kind))
            port = stack.enter_context(counting_proxy(server.port, meter))
            url = server.new_database().replace(f":{server.port}/", f":{port}/")
        for history in args.history:
            for n in range(max(PROCESSES)):
                job = fill, url, f"{history}-{n}", args.sessions, history
                pool.submit(on_loop, args.loop, *job).result()
            for processes in PROCESSES:
                runs = [
                    measure(args, pool, meter, url, server, processes, history)
                    for _ in range(args.runs)
                ]
                cells = [f"{statistics.median(each):.1f}" for each in zip(*runs, strict=True)]
                print(f"| {kind} | {history} | {processes} | {' | '.join(cells)} |", flush=True)


def main():
    options = harness.parser(__doc__, runs=1)
    kinds = ["sqlite", *databases.KINDS]
    options.add_argument("--storage", nargs="+", choices=kinds, default=kinds)
    options.add_argument("--history", nargs="+", type=int, default=[40, 400])
    options.add_argument("--sessions", type=int, default=20)
    options.add_argument("--turns", type=int, default=8)
    args = options.parse_args()

    each = "turns/s | CPU ms | database CPU ms | trips"
    print(f"| storage | messages | processes | alone: {each} | together: {each} |")
    context = multiprocessing.get_context("spawn")
    meter = Meter(context)
    with ProcessPoolExecutor(max(PROCESSES), context, join, (meter,)) as pool:
        for kind in args.storage:
            run_kind(args, pool, meter, kind)


if __name__ == "__main__":
    main()
