"""Each command that calls a model can choose its wire format."""

import io

import pytest
from anyio.from_thread import start_blocking_portal

from runtime.cli import main
from runtime.cli.arguments import parser
from runtime.server.settings import load_settings
from runtime.server.standalone import _agent
from runtime.testing import ScriptedServer, Thought

PATHS = {None: "/v1/chat/completions", "responses": "/v1/responses", "anthropic": "/v1/messages"}


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    scripted = ScriptedServer(lambda _: [Thought("Hm."), "Noted."], strict=True)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(scripted):
        yield scripted


def flags(server, api):
    return ["--model", "m", "--base-url", server.base_url, *(["--api", api] if api else [])]


def paths(server):
    return {request.path for request in server.requests}


@pytest.mark.parametrize("api", PATHS)
def test_chat_and_summarize_speak_the_chosen_format(server, api, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("One.\nTwo.\nThree.\nFour.\n"))
    assert main(["chat", *flags(server, api)]) == 0
    assert capsys.readouterr().out.count("Noted.") == 4
    sizes = ["--max-messages", "4", "--keep-messages", "2"]
    assert main(["summarize", *sizes, *flags(server, api)]) == 0
    assert len(server.requests) > 4
    assert paths(server) == {PATHS[api]}


@pytest.mark.slow
@pytest.mark.parametrize("api", ["responses", "anthropic"])
def test_the_demo_audits_the_prompts_of_each_format(server, api, capsys):
    assert main(["demo", *flags(server, api)]) == 0
    assert "72 prompts sent, 0 crossed, 0 lost" in capsys.readouterr().out
    assert paths(server) == {PATHS[api]}


@pytest.mark.slow
def test_bench_speaks_the_chosen_format_with_the_chosen_effort(server):
    load = ["--sessions", "1", "--turns", "1", "--reasoning-effort", "none"]
    assert main(["bench", *load, *flags(server, "responses")]) == 0
    assert server.requests[0].body["reasoning"] == {"effort": "none"}


def test_serve_takes_the_format_from_a_flag_or_the_environment():
    environment = {"SESSION_RUNTIME_API": "anthropic", "SESSION_RUNTIME_MODEL": "m"}

    def model(*given):
        return _agent(
            load_settings(vars(parser().parse_args(["serve", *given])), environment)
        ).model

    assert type(model()).__name__ == "AnthropicMessages"
    chosen = model("--api", "responses", "--reasoning-effort", "low")
    assert (type(chosen).__name__, chosen.reasoning_effort) == ("OpenAIResponses", "low")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            (f"{name} --api responses", "--api needs --model")
            for name in ("demo", "bench", "serve")
        ),
        ("chat --model m --api anthropic --reasoning-effort low", "only for the APIs"),
        ("serve --config wrong.toml", "api must be one of chat, responses, anthropic"),
    ],
)
def test_a_wrong_or_idle_option_is_refused(arguments, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wrong.toml").write_text('model = "m"\napi = "gemini"')
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
