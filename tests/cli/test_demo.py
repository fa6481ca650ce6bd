import re
import shutil
import signal
import subprocess
from dataclasses import replace

import pytest
from anyio.from_thread import start_blocking_portal

from runtime.cli import main
from runtime.cli.audit import Witness
from runtime.testing import ScriptedModel, ScriptedServer
from runtime.values.model import Prompt


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("runtime.cli.demo.ScriptedModel", lambda script, **_: ScriptedModel(script))


def plant(monkeypatch, spoil):
    """Spoil the messages of Alice's prompt after the restart."""
    render = ScriptedModel.render

    def spoiled(self, prompt):
        messages = prompt.messages
        if "Alice" in messages[1].text and messages[-1].text.endswith("?"):
            messages = spoil(*messages)
        return render(self, Prompt(messages))

    monkeypatch.setattr(ScriptedModel, "render", spoiled)


def test_the_demo_passes_under_eviction_and_says_its_model_is_scripted(capsys):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    assert "scripted" in out
    assert re.search(r"[1-9]\d* evictions", out)
    assert "24 of 24 sessions recalled" in out
    assert "OK: 72 prompts sent, 0 crossed, 0 lost." in out


def test_the_demo_kills_a_child_of_its_own_and_finishes_that_childs_turns(monkeypatch, capsys):
    children, popen = [], subprocess.Popen

    def start(*arguments, **options):
        children.append(popen(*arguments, **options))
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", start)
    assert main(["demo"]) == 0
    [child] = children
    assert child.returncode == -signal.SIGKILL
    out = capsys.readouterr().out
    assert f"kill -9 {child.pid}" in out
    assert "adopted 24 turns" in out


def test_a_child_that_cannot_start_gives_one_line(monkeypatch, capsys):
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    assert main(["demo"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "child process ended" in line


def test_a_crossed_message_fails_the_demo(monkeypatch, capsys):
    plant(monkeypatch, lambda *all_: (*all_, replace(all_[1], text="My name is Bruno.")))
    assert main(["demo"]) == 1
    out = capsys.readouterr().out
    assert "CROSSED acme/user-0: a prompt has 'My name is Bruno.'" in out
    assert "1 crossed, 0 lost" in out


def test_a_lost_message_fails_the_demo(monkeypatch, capsys):
    plant(monkeypatch, lambda system, _, *rest: (system, *rest))
    assert main(["demo"]) == 1
    out = capsys.readouterr().out
    assert "LOST acme/user-0: a prompt lacks 'My name is Alice.'" in out
    assert "0 crossed, 1 lost" in out


def test_messages_out_of_order_are_a_fault():
    witness = Witness()
    witness.transcript += [("user", "a"), ("assistant", "b")]
    witness.compare("a prompt", reversed(witness.transcript))
    assert witness.lost == ["a prompt is out of order"]


def test_a_server_gets_capped_requests_and_its_text_is_shown_inert(capsys):
    server = ScriptedServer("[/b] \x1b[2J", strict=True)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(server):
        assert main(["demo", "--base-url", server.base_url, "--model", "m"]) == 0
    out = capsys.readouterr().out
    assert "[/b] \ufffd[2J" in out
    assert "scripted" not in out
    assert [request.body["max_tokens"] for request in server.requests] == [32] * 72


def test_a_refusing_server_gives_one_line(capsys):
    server = ScriptedServer(api_key="k")
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(server):
        assert main(["demo", "--base-url", server.base_url, "--model", "m"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert "Wrong API key" in line


def test_a_base_url_needs_a_model(capsys):
    assert main(["demo", "--base-url", "http://127.0.0.1:1"]) == 2
    assert "needs --model" in capsys.readouterr().err
