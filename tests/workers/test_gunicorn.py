"""Call workers under a server that imports the app, forks, and handles its children's signals."""

import socket
import sys
from pathlib import Path
from subprocess import Popen

import httpx
import psutil
import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("app", "worker_class"), [("asgi", "uvicorn.workers.UvicornWorker"), ("wsgi", "sync")]
)
def test_a_call_runs_in_a_worker_that_ends_with_gunicorn(app, worker_class):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", f"tests.workers.gunicorn_app:{app}"]
        command += ["--preload", "--worker-class", worker_class, "--timeout", "0"]
        command += ["--bind", f"fd://{listener.fileno()}", "--no-control-socket"]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = Popen(command, cwd=Path(__file__).parents[2], pass_fds=[listener.fileno()])
    with server:
        try:
            host, call_worker = httpx.get(url, timeout=120, trust_env=False).json()
            assert psutil.Process(host).ppid() == server.pid
            assert call_worker not in (host, server.pid)
        finally:
            server.terminate()
    assert server.returncode == 0
    assert not psutil.pid_exists(call_worker)
