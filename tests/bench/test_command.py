import ast
import json
import re
import signal
import socket
import sys
import threading
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import anyio
import pytest
import uvicorn
from anyio.from_thread import start_blocking_portal
from fastapi import FastAPI, Request

import runtime.bench
from benchmarks.harness import model_server
from runtime import Agent, OpenAIChat, Session, SlidingWindow, Turn, open_runtime
from runtime.bench.report import report
from runtime.bench.results import Result
from runtime.cli import main
from runtime.server import ChatApi, Identity
from runtime.testing import ScriptedModel, ScriptedServer
from tests.bench.kit import bench, faults
from tests.databases import reserved_port
from tests.server.kit import serve_command

MEMORY = ("--storage", "memory://")
ATTACK = '<script src="x">\x1b[2J</script>'


@pytest.mark.parametrize("loop", ["asyncio", "uvloop", "trio"])
def test_a_run_measures_and_checks_every_turn(loop, tmp_path, capsys):
    status, result = bench(tmp_path, "--loop", loop, "--message-chars", 5000)
    (step,) = result["steps"]
    counts = {name: spread["count"] for name, spread in step["latencies"].items()}
    assert (status, step["completed"], step["errors"]) == (0, 9, {})
    assert counts == {"queued": 9, "first_token": 9, "gap": counts["gap"], "turn": 9}
    assert min(step["cpu"], step["memory_peak"], step["disk"]) > 0
    assert step["timeline"][-1]["at"] == step["seconds"]
    assert "OK: 9 prompts and 3 histories" in capsys.readouterr().out


def stored(storage, *said):
    async def look():
        async with open_runtime(Agent(ScriptedModel()), storage=storage) as rt:
            for text in said:
                await rt.scope("bench-0", "bench", "bench").session("bench-mine").send(text)
            return [key.conversation async for key in rt.session_keys()]

    return anyio.run(look)


def test_ctrl_c_gives_a_report_and_leaves_only_the_sessions_of_others(monkeypatch, tmp_path):
    storage, text, turns = f"sqlite:///{tmp_path}/chats.db", Turn.text, []
    stored(storage, "Hello")

    def interrupting(self):
        turns.append(self)
        if len(turns) == 8:
            signal.raise_signal(signal.SIGINT)
        return text(self)

    monkeypatch.setattr(Turn, "text", interrupting)
    page = tmp_path / "report.html"
    status, result = bench(tmp_path, "--storage", storage, "--html", page, turns=100_000)
    assert (status, result["interrupted"], faults(result)) == (130, True, set())
    assert result["steps"][0]["checks"]["histories"] == 3
    assert "INTERRUPTED" in page.read_text("utf-8")
    assert stored(storage) == ["bench-mine"]


@pytest.mark.parametrize(("latency", "status", "levels"), [(60, 0, [2, 4, 6]), (1e-6, 1, [2, 1])])
def test_a_sweep_follows_the_target(latency, status, levels, tmp_path):
    options = ("--sweep", latency, "--max-load", 6, "--html", tmp_path / "report.html")
    found, result = bench(tmp_path, *MEMORY, *options, sessions=2, turns=1)
    assert (found, [step["load"]["concurrency"] for step in result["steps"]]) == (status, levels)


@pytest.mark.parametrize("sound_steps", [0, 1])
def test_a_sweep_that_fails_a_check_claims_no_limit(sound_steps, monkeypatch, tmp_path, capsys):
    history, reads = Session.history, count()

    async def forgetful(self):
        return await history(self) if next(reads) < sound_steps else []

    monkeypatch.setattr(Session, "history", forgetful)
    status, _ = bench(tmp_path, *MEMORY, "--sweep", 60, sessions=1, turns=1)
    printed = capsys.readouterr().out
    assert status == 1
    assert f"stopped on a failed check at {sound_steps + 1} sessions at once" in printed
    assert "limit is higher" not in printed
    assert "No load" not in printed


def test_headers_reach_a_named_endpoint_and_are_not_saved(tmp_path):
    server = ScriptedServer()
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(server):
        options = "--model", "m", "--base-url", server.base_url, "--header", "X-Team: s3cret"
        status, result = bench(tmp_path, *MEMORY, *options, turns=1, script=[])
    assert (status, [each.headers["x-team"] for each in server.requests]) == (0, ["s3cret"] * 3)
    assert "s3cret" not in json.dumps(result)


@contextmanager
def serving(chat):
    app = FastAPI(lifespan=chat.lifespan)
    app.include_router(chat.router)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.slow
def test_an_app_with_its_own_login_tool_and_window_passes(tmp_path):
    async def who(request: Request) -> Identity:
        return Identity("acme", request.headers["x-user"])

    async def find(order: int) -> str:
        orders.append(order)
        return "Shipped."

    orders = []
    with reserved_port() as port:
        model = OpenAIChat("scripted", base_url=f"http://127.0.0.1:{port}/v1", api_key="")
        agent = Agent(model, tools=[find], memory=SlidingWindow(10))
        with serving(ChatApi(agent, identity=who, storage="memory://")) as url:
            options = ["--url", url, "--model-port", port, "--header", "X-User: s3cret"]
            options += ["--tool-rounds", 1, "--tool", "find", "--tool-arguments", '{"order": 42}']
            status, result = bench(tmp_path, *options, "--window", 10, sessions=1, turns=5)
            assert (status, result["steps"][0]["completed"], orders) == (0, 5, [42] * 5)
            assert "s3cret" not in json.dumps(result)
            status, result = bench(tmp_path, *options, sessions=1, turns=5)
    assert (status, faults(result)) == (1, {"lost"})
    assert "give --window" in result["steps"][0]["checks"]["examples"][0]


def test_a_named_endpoint_is_checked_by_its_history(tmp_path):
    with model_server() as url:
        url = url.replace("//", "//ann:s3cret@")
        options = ("--model", "echo", "--base-url", url, "--rate", 200)
        status, result = bench(tmp_path, *MEMORY, *options, script=[])
    (step,) = result["steps"]
    assert (status, step["checks"]["prompts"], step["checks"]["histories"]) == (0, 0, 3)
    assert step["latencies"]["queued"]["count"] == 9
    assert "s3cret" not in json.dumps(result)


@pytest.mark.slow
def test_a_running_server_is_loaded_checked_and_left_as_it_was(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--model", "scripted", "--base-url", f"http://127.0.0.1:{port}/v1"]
    options += ["--key", "ann=acme:ann", "--key", "s3cret=globex:bob"]
    with serve_command(tmp_path, *options) as server:
        server.http.post("/api/v1/sessions/mine/turns", json={"text": "Hi"})
        keys = ("--url", server.url, "--key", "ann", "--key", "s3cret")
        status, result = bench(tmp_path, *keys, "--model-port", port, "--faults", 0.6, turns=10)
        left = server.http.get("/api/v1/sessions").json()["sessions"]
        assert main(["bench", "--url", server.url, "--key", "wrong"]) == 1
    (step,) = result["steps"]
    assert (status, step["load"]["tenants"], step["checks"]["histories"]) == (0, 2, 3)
    assert step["checks"]["prompts"] == step["completed"] == step["latencies"]["queued"]["count"]
    assert step["errors"]["model_incomplete"] > 0
    assert [session["conversation"] for session in left] == ["mine"]
    assert "s3cret" not in json.dumps(result)
    assert "key 1 failed: invalid_api_key" in capsys.readouterr().err


def test_two_results_are_compared_and_their_text_is_inert(tmp_path, capsys):
    _, result = bench(tmp_path, *MEMORY)
    before, after, page = (tmp_path / name for name in ("result.json", "after.json", "both.html"))
    step = result["steps"][0]
    step["cpu"] *= 2
    step["errors"], step["warnings"], step["checks"]["examples"] = {ATTACK: 0}, [ATTACK], [ATTACK]
    result["setup"][ATTACK] = result["started"] = ATTACK
    after.write_text(json.dumps(result))
    capsys.readouterr()
    assert main(["bench", "--compare", str(before), str(after), "--html", str(page)]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"CPU a turn.*\+100%", printed)
    assert "\x1b[2J" not in printed
    single = report(Result.read(after))
    for html in (page.read_text("utf-8"), single):
        assert "<svg" in html
        assert "&lt;script" in html
        assert not re.search(r"<script|<link|<img|href=|url\(|@import|https?:", html)


def test_a_port_in_use_is_told_in_one_line(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        options = ["--url", f"http://127.0.0.1:{port}", "--key", "k", "--model-port", port]
        assert main(["bench", *options]) == 1
    assert "Change --model-port" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--rate 5 --think 1", "--think has no effect"),
        ("--concurrency 9 --sessions 3", "above --sessions"),
        ("--max-load 5", "needs --sweep"),
        ("--sweep 1 --max-load 5", "below the sweep's start"),
        ("--url nowhere --key k", "must be like"),
        ("--url nowhere --key k --faults 0.1", "needs --model-port"),
        ("--json missing/result.json", "Cannot write"),
        ("--compare bad.json bad.json", "not a result"),
        ("--compare bad.json bad.json --turns 1", "--turns has no effect"),
        ("--storage nonsense", "must be a URL"),
        ("--faults 2", "from 0 to 1"),
        ("--rate nan", "or more"),
        ("--header a:b", "needs --url or --model"),
        ("--url http://127.0.0.1:1 --header s3cret", "--header 1 must be"),
        ("--url http://127.0.0.1:1 --header a:b --header A:c", "sets a twice"),
        ("--url http://127.0.0.1:1 --header Content-Length:1", "cannot set"),
        ("--url http://127.0.0.1:1 --header Authorization:x --key k", "only one of them"),
        ("--url nowhere --key k --window 10", "needs --model-port"),
        ("--url nowhere --model-port 1 --tool-rounds 1", "needs --tool"),
        ("--url nowhere --model-port 1 --tool find", "needs --tool-rounds"),
        (
            "--url http://127.0.0.1:1 --key k --model-port 1 --tool-rounds 1 --tool f "
            "--tool-arguments 1",
            "JSON object",
        ),
        ("--model m --tool-rounds 1", "--tool-rounds has no effect"),
    ],
)
def test_a_wrong_option_is_refused_with_its_cause(options, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("bad.json").write_text("{}")
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["bench", *options.split()]))
    assert cause in capsys.readouterr().err


def test_the_benchmark_uses_only_the_public_api():
    public = {"runtime", "runtime.model", "runtime.testing"}
    for path in Path(runtime.bench.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                assert not any(each.name.startswith("runtime") for each in node.names), path
            elif isinstance(node, ast.ImportFrom) and re.match(r"runtime(?!\.bench)", node.module):
                assert node.module in public, path
                exported = __import__(node.module, fromlist=["__all__"]).__all__
                assert {each.name for each in node.names} <= {*exported}, path
