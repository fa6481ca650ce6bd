"""`session-runtime serve`: the HTTP API, for those who have no app of their own."""

import json
import multiprocessing
import os
import secrets
import signal
import socket
import sys
import threading
from argparse import Namespace
from contextlib import nullcontext
from tempfile import TemporaryDirectory

import anyio

from runtime import SessionRuntimeError
from runtime.storage.urls import open_storage

# After the drain, the seconds that are left for the last bytes to reach slow clients.
_FLUSH = 2


def run(args: Namespace) -> int:
    try:
        import uvicorn

        from runtime.server.settings import load_settings, unknown_variables
        from runtime.server.standalone import FIGURES_FOLDER, HANDOVER, RUNTIME_FAILED, build_app
    except ModuleNotFoundError as error:
        raise SessionRuntimeError(
            f"serve needs {error.name}. "
            "Install session-runtime with it: pip install '.[server]' in its folder."
        ) from None

    for name in unknown_variables(os.environ):
        print(f"warning: {name} is not a setting, and is ignored.", file=sys.stderr)
    settings = load_settings(vars(args), os.environ)
    # Faults are found here, where they can be told in one line and not by each worker.
    build_app(settings)
    settings = settings.model_copy(update={"port": _claim(settings.host, settings.port)})
    anyio.run(_prepare, settings.storage)

    if settings.echoes:
        print("No --model was given, so a scripted model echoes each message.")
    if not settings.key:
        key = f"sk-{secrets.token_urlsafe(24)}"
        print(f"No --key was given, so here is one for this run: {key}")
        made = {"key": (f"{key}=local:me",), "operator_key": settings.operator_key or key}
        settings = settings.model_copy(update=made)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    print(f"Serving on http://{host}:{settings.port} (open it for the console)", flush=True)

    # This JSON is ASCII, since the locale's encoding may lack a letter that the file has.
    os.environ[HANDOVER] = json.dumps(settings.model_dump())
    # uvicorn raises the signal again once it has stopped, but a drain is a success.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    failed = threading.Event()

    def stop_as_failed(number: int, frame: object) -> None:
        failed.set()
        signal.raise_signal(signal.SIGTERM)

    signal.signal(RUNTIME_FAILED, stop_as_failed)
    if settings.resume and settings.workers > 1:
        _pass_sigterm_on()
    with (
        TemporaryDirectory(prefix="session-runtime-")
        if settings.workers > 1
        else nullcontext("") as folder
    ):
        os.environ[FIGURES_FOLDER] = folder
        uvicorn.run(
            "runtime.server.standalone:worker_app",
            factory=True,
            host=settings.host,
            port=settings.port,
            workers=settings.workers,
            lifespan="on",
            timeout_graceful_shutdown=_FLUSH,
        )
    if failed.is_set():
        raise SessionRuntimeError("The runtime failed, so the server stopped. The log says why.")
    return 0


def _pass_sigterm_on() -> None:
    """Tell the workers at once. uvicorn looks at its signals only twice a second."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    # This hears every signal, though uvicorn replaces the handlers.
    signal.set_wakeup_fd(writer.fileno())

    def forward() -> None:
        with reader, writer:
            while True:
                if signal.SIGTERM in reader.recv(64):
                    for worker in multiprocessing.active_children():
                        worker.terminate()

    threading.Thread(target=forward, name="pass SIGTERM on", daemon=True).start()


def _claim(host: str, port: int) -> int:
    """Check that the address is free. Return the port, which the system chooses for 0."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise SessionRuntimeError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port."
        ) from None


async def _prepare(storage: str) -> None:
    async with open_storage(storage):
        pass
