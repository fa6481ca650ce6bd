"""`serve` and `bench` with `--call-workers`."""

import psutil
import pytest

from benchmarks.harness import model_server
from tests.bench.kit import bench
from tests.server.kit import bearer, serve_command

pytestmark = pytest.mark.slow


def test_bench_checks_every_turn_that_a_worker_ran(tmp_path, capsys):
    status, result = bench(tmp_path, "--call-workers", 1)
    (step,) = result["steps"]
    assert (status, step["completed"], step["errors"]) == (0, 9, {})
    assert step["memory_peak"] > psutil.Process().memory_info().rss
    assert "OK: 9 prompts and 3 histories" in capsys.readouterr().out


def test_serve_has_call_workers_and_stops_them(tmp_path):
    with model_server("--chunks", 3) as url:
        options = ["--call-workers", "2", "--model", "scripted", "--base-url", url]
        options += ["--key", "ann=acme:ann", "--operator-key", "operator"]
        with serve_command(tmp_path, *options, env={"OPENAI_API_KEY": "s3cret"}) as server:
            server.http.post("/api/v1/sessions/main/turns", json={"text": "Hi"})
            events = server.http.get("/api/v1/sessions/main/turns/1/events").text
            metrics = server.http.get("/metrics", headers=bearer("operator")).text
            workers = psutil.Process(server.process.pid).children()
            assert "s3cret" not in str([worker.cmdline() for worker in workers])
    assert " word word word" in events
    assert "_call_workers 2.0" in metrics
    assert "_call_worker_calls_total 1.0" in metrics
    assert [worker.is_running() for worker in workers] == [False, False]
