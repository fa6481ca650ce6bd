"""The commands in an ASCII locale, which Python is told not to take for UTF-8 by itself."""

import os
import subprocess
import sys

import pytest
from anyio.from_thread import start_blocking_portal

from runtime.testing import ScriptedServer
from tests.server.kit import COMPLETIONS, asking, serve_command

pytestmark = pytest.mark.slow

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
SYSTEM = "Réponds en français, 或中文."


@pytest.fixture
def provider():
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(ScriptedServer()) as server,
    ):
        yield server


def run(folder, *arguments, stdin=""):
    return subprocess.run(
        [sys.executable, "-m", "runtime", *arguments],
        cwd=folder,
        env={**os.environ, **ASCII},
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=60,
    )


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        (["--system", SYSTEM], {}),
        ([], {"SESSION_RUNTIME_SYSTEM": SYSTEM}),
        (["--config", "réglages.toml"], {}),
    ],
    ids=["flag", "variable", "file"],
)
def test_serve_gives_the_model_an_accented_system_prompt(provider, tmp_path, options, variables):
    settings = f'system = "{SYSTEM}"\nstorage = "sqlite:///données.db"\nworkers = 2'
    (tmp_path / "réglages.toml").write_text(settings, "utf-8")
    model = "--model", "m", "--base-url", provider.base_url, "--key", "ann=société:zoë"
    with serve_command(tmp_path, *model, *options, env=ASCII | variables) as server:
        assert server.http.post(COMPLETIONS, json=asking()).status_code == 200
    assert provider.prompts[0].messages[0].text == SYSTEM
    assert (tmp_path / "données.db").exists() == ("--config" in options)


def test_names_paths_input_and_output_keep_their_accents(provider, tmp_path):
    session = "café", "--user", "zoë", "--storage", "sqlite:///données.db"
    model = "--model", "m", "--base-url", provider.base_url, "--system", SYSTEM
    assert run(tmp_path, "chat", *session, *model, stdin="Łódź\n").stdout == "You said: Łódź\n"
    assert provider.prompts[0].messages[0].text == SYSTEM
    assert "You said: Łódź" in run(tmp_path, "history", *session).stdout
    assert "thé" in run(tmp_path, "history", "thé", *session[1:]).stderr


@pytest.mark.parametrize(
    "command",
    [("serve", "--system"), ("chat", "--model", "m", "--system"), ("summarize", "--prompt")],
    ids=lambda command: command[0],
)
def test_text_in_another_encoding_is_refused_by_name(command, tmp_path):
    refused = run(tmp_path, *command, "café".encode("latin-1"))
    assert refused.returncode == 2
    assert f"{command[-1].lstrip('-')}: It has bytes that are not utf-8" in refused.stderr
