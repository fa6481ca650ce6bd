"""`session-runtime serve`, in processes of its own."""

import json
import os
import re
import socket
import sys
import time
from contextlib import ExitStack, contextmanager

import anyio
import httpx
import psutil
import pytest
from anyio.from_thread import start_blocking_portal

from runtime.cli import main
from runtime.testing import ScriptedServer, Thought
from tests.agent.mcp.kit import TIME
from tests.kit import call
from tests.server.kit import (
    CHAT,
    COMPLETIONS,
    GATEWAY,
    asking,
    bearer,
    parse_events,
    serve_command,
    text_of,
)

EVENTS = f"{CHAT}/turns/1/events"


@contextmanager
def held_provider():
    """Give the options for a model that stops in mid-reply, and a function that lets it go on."""
    with start_blocking_portal() as portal:
        go = portal.call(anyio.Event)
        provider = ScriptedServer(lambda prompt: ["One", " two", go, " three"])
        with portal.wrap_async_context_manager(provider):
            options = "--model", "any", "--base-url", provider.base_url, "--key", "ann=acme:ann"
            yield options, lambda: portal.call(go.set)


def read_until(chunks, part):
    text = ""
    while part not in text:
        text += next(chunks)
    return text


@pytest.mark.slow
def test_with_no_options_it_makes_one_key_for_all_workers_and_stores_in_a_file(tmp_path):
    with serve_command(tmp_path, env={"SESSION_RUNTIME_WORKERS": "2"}) as server:
        (key,) = re.findall(r"sk-\S+", server.log.read_text())
        headers = {**bearer(key), "X-Conversation-Id": "chat", "Connection": "close"}
        for _ in range(8):
            answer = server.http.post(COMPLETIONS, json=asking(temperature=1), headers=headers)
            assert answer.json()["choices"][0]["message"]["content"] == "You said: Hi"
        for path, methods in server.http.get("/openapi.json").json()["paths"].items():
            for method in methods:
                answer = server.http.request(method, re.sub(r"{\w+}", "1", path))
                assert answer.status_code == (200 if path in ("/health", "/ready") else 401)
    log = server.log.read_text()
    assert server.url.startswith("http://127.0.0.1:")
    assert (log.count(key), "scripted" in log, server.process.returncode) == (1, True, 0)
    assert f"{server.url} (open it for the console)" in log
    assert log.count("Started server process") == 2
    assert (tmp_path / "chats.db").exists()


@pytest.mark.slow
def test_a_stream_begun_on_one_process_is_resumed_on_a_second_and_cancelled_on_a_third(tmp_path):
    with held_provider() as (options, _), ExitStack() as stack:
        first, second, third = (
            stack.enter_context(serve_command(tmp_path, *options)).http for _ in range(3)
        )
        first.post(f"{CHAT}/turns", json={"text": "Hi"})
        with first.stream("GET", EVENTS) as stream:
            begun = parse_events(read_until(stream.iter_text(), ' two","attempt":1}\n\n'))[:1]
        with second.stream("GET", EVENTS, headers={"Last-Event-ID": begun[0].id}) as stream:
            assert third.post(f"{CHAT}/turns/1/cancel").json()["status"] == "cancelled"
            rest = parse_events(stream.read().decode())
        stored = third.get(f"{CHAT}/messages").json()["messages"][-1]["text"]
    assert text_of(begun + rest) == stored == "One two"
    assert rest[-1].data["status"] == "cancelled"


@pytest.mark.parametrize(("grace", "status"), [("20", "completed"), ("0.5", "interrupted")])
@pytest.mark.slow
def test_sigterm_turns_readiness_off_and_gives_open_streams_the_grace(tmp_path, grace, status):
    with (
        held_provider() as (options, go_on),
        serve_command(tmp_path, *options, "--grace", grace) as server,
    ):
        http = server.http
        http.post(f"{CHAT}/turns", json={"text": "Hi"})
        with http.stream("GET", EVENTS) as stream:
            chunks = stream.iter_text()
            read_until(chunks, " two")
            assert http.get("/ready").status_code == 200
            server.process.terminate()
            if status == "completed":
                while http.get("/ready").status_code != 503:
                    pass
                assert http.get("/health").status_code == 200
                refused = http.post(f"{CHAT}/turns", json={"text": "Hi"})
                assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
                go_on()
            assert parse_events("".join(chunks))[-1].data["status"] == status
        assert server.process.wait(15) == 0
    assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_a_gateway_reply_that_outlasts_the_grace_is_logged_in_one_line(tmp_path):
    with (
        held_provider() as (options, _),
        serve_command(tmp_path, *options, "--grace", "0.1") as server,
        server.http.stream("POST", GATEWAY, json={"query": "Hi"}) as stream,
    ):
        chunks = stream.iter_text()
        read_until(chunks, " two")
        server.process.terminate()
        with pytest.raises(httpx.RemoteProtocolError):
            list(chunks)
        assert server.process.wait(15) == 0
    log = server.log.read_text()
    assert (log.count("A reply was cut off"), "Traceback" in log) == (1, False)


@pytest.mark.slow
def test_a_wrong_path_method_or_variable_is_told(tmp_path):
    env = {"SESSION_RUNTIME_PROT": "1", "SESSION_RUNTIME_FAST": "0", "SESSION_RUNTIME_GRACE": "1"}
    with serve_command(tmp_path, env=env) as server:
        path, method = server.http.get("/nowhere"), server.http.get(GATEWAY)
    assert (path.status_code, path.json()["error"]["code"]) == (404, "not_found")
    assert (method.status_code, method.json()["error"]["code"]) == (405, "method_not_allowed")
    assert method.headers["Allow"] == "POST"
    assert re.findall(r"warning: (\w+)", server.log.read_text()) == ["SESSION_RUNTIME_PROT"]


@pytest.mark.slow
def test_it_recalls_summarizes_and_keeps_its_prompt_and_searches_private(tmp_path):
    prompts = []

    def answer(prompt):
        prompts.append(repr(prompt))
        return [Thought("SECRET"), "Noted."]

    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(ScriptedServer(answer)) as provider,
        serve_command(
            tmp_path,
            *("--model", "any", "--base-url", provider.base_url, "--key", "ann=acme:ann"),
            *("--system", "SECRET", "--recall", "--summaries"),
        ) as server,
    ):
        http = server.http
        for text in ["My locker is 4417", *map(str, range(16))]:
            http.post(GATEWAY, json={"query": text, "session_id": "chat"})
        while http.get(f"{CHAT}/summary").json()["summary"] != "Noted.":
            time.sleep(0.05)
        for number in range(6):  # The next cut puts the summary in the digest's place.
            http.post(GATEWAY, json={"query": str(number), "session_id": "chat"})
        preview = http.post(f"{CHAT}/preview", json={"text": "Which locker?"})
        assert "recalled" in [each["reason"] for each in preview.json()["verdicts"]]
        assert "SECRET" in prompts[0]
        for shown in (preview, http.get(f"{CHAT}/messages"), http.get(EVENTS)):
            assert "SECRET" not in shown.text
        assert len(http.get("/api/v1/search?q=locker").json()["hits"]) == 1
    assert "/api/v1/search" in server.log.read_text()
    assert "locker" not in server.log.read_text()


def test_a_port_in_use_is_told_in_one_line(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--port", str(taken.getsockname()[1])]) == 1
    assert "Change --host or --port" in capsys.readouterr().err


# Ends the runtime of whichever worker first removes the file "doom".
DOOM = """
import contextlib, os, anyio
from runtime.sessions.heartbeat import Heartbeat

async def run(*args):
    while True:
        await anyio.sleep(0.05)
        with contextlib.suppress(FileNotFoundError):
            os.remove("doom")
            raise ZeroDivisionError

Heartbeat.run = run
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["1", "2"])
def test_it_exits_with_an_error_when_a_runtime_fails(tmp_path, workers):
    (tmp_path / "sitecustomize.py").write_text(DOOM)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    with serve_command(tmp_path, "--workers", workers, env={"PYTHONPATH": path}) as server:
        (tmp_path / "doom").touch()
        assert server.process.wait(30) == 1
    log = server.log.read_text()
    assert "ZeroDivisionError" in log
    assert "The runtime failed" in log


@pytest.mark.slow
def test_it_takes_mcp_servers_from_its_config_file_and_the_user_approves_their_calls(tmp_path):
    (tmp_path / "serve.toml").write_text(
        f"[mcp.time]\ncommand = {json.dumps(TIME[0])}\nargs = {json.dumps(TIME[1:])}\n"
        'approval = ["get_current_time"]\nconnect_timeout = 60\n'
    )
    provider = ScriptedServer([call("time__get_current_time", timezone="Asia/Tokyo"), "Late."])
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(provider):
        options = "--model", "any", "--base-url", provider.base_url, "--key", "ann=acme:ann"
        with serve_command(tmp_path, *options, "--config", "serve.toml") as server:
            server.http.post(f"{CHAT}/turns", json={"text": "What time is it?"})
            with server.http.stream("GET", EVENTS) as stream:
                read_until(stream.iter_text(), "event: waiting")
            [pending] = server.http.get(f"{CHAT}/turns/1").json()["pending"]
            server.http.post(
                f"{CHAT}/turns/1/approve", json={"id": pending["id"]}
            ).raise_for_status()
            assert text_of(parse_events(server.http.get(EVENTS).text)) == "Late."
            [child] = psutil.Process(server.process.pid).children()
    assert "+09:00" in provider.prompts[1].messages[-1].text
    assert not child.is_running()
