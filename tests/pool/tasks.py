"""Tasks for the tests, in a module that a worker process can import."""

import os
import sys
import threading
import time

import anyio

from runtime import current_task, task

shared = {}


@task
def add(a: int, b: int) -> int:
    return a + b


@task
async def nap(seconds: float, fail: bool = False) -> float:
    """Return when it began."""
    began = anyio.current_time()
    await anyio.sleep(seconds)
    if fail:
        raise KeyError("nap")
    return began


class Unpicklable(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


def _act(what, value=None):
    match what:
        case "append":
            value.append(1)
            return value
        case "count":
            for n in range(value):
                current_task().report(n)
        case "pid":
            print("noise")
            return os.getpid()
        case "raise":
            raise value
        case "odd":
            raise Unpicklable(1, 2)
        case "exit":
            sys.exit(3)
        case "die":
            os._exit(7)
        case "lock":
            return threading.Lock()
        case "spin":
            current_task().report(os.getpid())
            if value:
                open(value, "x").close()
            while not current_task().cancelled:
                time.sleep(0.001)
    return None


@task
async def on_loop(what, value=None):
    return _act(what, value)


@task
def in_thread(what, value=None):
    return _act(what, value)


@task(runs_in="process")
def in_process(what, value=None):
    return _act(what, value)


@task
async def call_shared(name, *args):
    return await shared[name](*args)


@task
def call_shared_in_thread(name):
    return shared[name]()
