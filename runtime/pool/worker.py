"""A worker process. It reads calls from one pipe, and writes progress and outcomes to another."""

import os
import pickle
import runpy
import struct
import sys
import threading
from contextvars import Context
from functools import partial
from queue import SimpleQueue
from types import ModuleType
from typing import Any, BinaryIO

from runtime.errors import InvalidInputError
from runtime.pool.execution import RunningTask, run_blocking

HEADER = struct.Struct("!?Q")  # Whether this is progress, and its size.
# multiprocessing gives a script this name in a child process. Importing multiprocessing makes it an
# alias of `__main__` in the parent, so pickle finds the script's classes on both sides.
_MAIN = "__mp_main__"

_loading_script = False


def refuse_while_loading_script() -> None:
    """Refuse to open a pool while a worker imports the main script.

    Otherwise a script with no `__main__` guard would start workers without end.
    """
    if _loading_script:
        raise InvalidInputError(
            "A worker process imported the script to find a task, and the script opened a pool. "
            "Put its start under `if __name__ == '__main__':`."
        )


def serve(module: str | None, path: str | None) -> None:
    """Run calls until the pool goes away. The parent's `__main__` is `module`, or at `path`."""
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What a task reads or prints must not touch the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    script = sys.modules["__main__"] = ModuleType(_MAIN)
    vars(script)["__getattr__"] = partial(_load_script, script, module, path)
    inbox: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read, args=(calls, inbox), daemon=True).start()
    lock = threading.Lock()

    def send(is_progress: bool, data: bytes) -> None:
        with lock:
            replies.write(HEADER.pack(is_progress, len(data)) + data)
            replies.flush()

    while True:
        link = RunningTask(partial(send, True))
        outcome = Context().run(run_blocking, inbox.get(), link)
        link._send = None  # A thread that the task left behind must not report to the next one.
        send(False, pickle.dumps(outcome))
        del outcome


def _read(calls: BinaryIO, inbox: SimpleQueue[bytes]) -> None:
    while len(header := calls.read(HEADER.size)) == HEADER.size:
        inbox.put(calls.read(HEADER.unpack(header)[1]))
    os._exit(0)  # The pool's process is gone, so nobody wants what is running.


def _load_script(script: ModuleType, module: str | None, path: str | None, name: str) -> Any:
    """Run the parent's script, but only once something is looked up in it."""
    global _loading_script
    if not name.startswith("__") and not _loading_script and (module or path):
        _loading_script = True
        try:
            if module:
                names = runpy.run_module(module, run_name=_MAIN, alter_sys=True)
            else:
                names = runpy.run_path(str(path), run_name=_MAIN)
        finally:
            _loading_script = False
        del vars(script)["__getattr__"]
        vars(script).update(names)
        sys.modules[_MAIN] = script
        return getattr(script, name)
    raise AttributeError(f"the main script has no {name!r}")
