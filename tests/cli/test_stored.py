import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import anyio
import pytest
from anyio.from_thread import start_blocking_portal

from runtime import Agent, RateLimit, StorageError, open_runtime
from runtime.cli import main
from runtime.models.apis import model_for
from runtime.testing import HttpError, ScriptedModel, ScriptedServer, Stall
from tests.kit import dialogue

HOSTILE = "[/b] \x1b[2J \x9b"
PROGRAM = [sys.executable, "-m", "runtime"]


@pytest.fixture(autouse=True)
def _scratch_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    def run(*argv, status=0):
        try:
            code = main(argv)
        except SystemExit as leaving:
            code = leaving.code
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed

    return run


@pytest.fixture
def store(cli):
    def add(name, messages, *options, status=0, **fields):
        Path("in.json").write_text(json.dumps({"messages": messages, **fields}))
        return cli("import", "in.json", "--conversation", name, *options, status=status)

    return add


@contextmanager
def serving(script):
    server = ScriptedServer(script)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(server):
        yield server, portal, ("summarize", "--base-url", server.base_url, "--model", "m")


def test_sessions_are_filtered_and_users_text_is_inert(cli, store):
    store("a", [{"role": "user", "content": HOSTILE}], title=HOSTILE)
    store("b", dialogue(3), "--tenant", "acme")
    for out in (cli("sessions").out, cli("history", "a").out):
        assert "[/b] \ufffd[2J \ufffd" in out
    out = cli("sessions", "--json", "--tenant", "local", "--user", "me").out
    assert out.isascii()
    assert json.loads(out)["title"] == HOSTILE
    last = cli("history", "b", "--tenant", "acme", "--limit", "1", "--json").out
    assert [json.loads(line)["text"] for line in last.splitlines()] == ["q3", "a3"]
    assert "no session" in cli("history", "b", status=1).err


@pytest.mark.slow
def test_an_export_piped_into_import_comes_out_the_same(cli, store):
    store("a", dialogue(3))
    cli("export", "-o", "first.jsonl")
    data = Path("first.jsonl").read_bytes()
    copy = ("--storage", "sqlite:///copy.db")
    subprocess.run([*PROGRAM, "import", "-", *copy], input=data, check=True, capture_output=True)
    assert cli("export", *copy).out.encode() == data
    assert "names its own" in cli("import", "first.jsonl", "--tenant", "t", status=2).err


def test_a_failed_export_keeps_the_earlier_file_and_none_replaces_the_database(
    cli, store, monkeypatch
):
    async def fail(*_):
        raise StorageError("The disk failed.")

    store("a", dialogue(1))
    cli("export", "-o", "chats.db", status=2)
    monkeypatch.setattr("runtime.storage.sql.backend.SqlStorage.turns", fail)
    Path("backup").write_text("earlier")
    cli("export", "-o", "backup", status=1)
    assert Path("backup").read_text() == "earlier"
    assert not list(Path().glob(".export*"))


def test_an_empty_export_says_so_and_one_that_was_cut_off_fails_the_import(cli, store):
    store("a", dialogue(1))
    assert "No session matched" in cli("export", "--tenant", "nobody").err
    Path("cut").write_text("".join(cli("export").out.splitlines(keepends=True)[:-1]))
    out, err = cli("import", "cut", "--storage", "sqlite:///copy.db", status=1)
    assert "1 new" in out
    assert "no closing line" in err


def test_a_diverged_session_fails_the_import(store):
    store("a", dialogue(1))
    assert "local/me/default/a is left alone" in store("a", dialogue(1, 5), status=1).err


@pytest.mark.parametrize(
    ("argv", "status"),
    [
        (["sessions"], 1),
        (["history"], 1),
        (["export", "-o", "out"], 1),
        (["import", "missing.json"], 1),
        (["summarize", "--model", "m", "--base-url", "URL"], 1),
        (["summarize", "--model", "m", "--base-url", "URL", "--keep-messages", "99"], 2),
        (["summarize", "--model", "m", "--base-url", "URL", "--jobs", "0"], 2),
        (["chat", "--model", "m", "--base-url", "URL", "--tenant", ""], 2),
        (["sessions", "--user", "me"], 2),
        (["sessions", "--storage", "chats.db"], 2),
    ],
)
def test_a_mistake_has_its_status_and_creates_no_file(cli, argv, status):
    with serving("unused") as (server, _, _):
        argv = [server.base_url if each == "URL" else each for each in argv]
        assert "error: " in cli(*argv, status=status).err
    assert not list(Path().iterdir())


def test_summarize_goes_past_a_failure_and_a_rerun_does_only_the_rest(cli, store):
    store("a", dialogue(20, 100))
    store("b", dialogue(20))
    store("short", dialogue(2))

    def script(prompt):
        return HttpError(400) if "q100" in prompt.messages[-1].text else "A summary."

    with serving(script) as (_, _, summarize):
        out, err = cli(*summarize, "--jobs", "1", status=1)
    assert "1 up to date, 1 need no summary, 1 failed" in out
    assert "error: local/me/default/a: " in err
    with serving("Another.") as (server, _, summarize):
        assert "2 up to date" in cli(*summarize).out
    assert len(server.prompts) == 1


def test_summarize_prints_whole_summaries_of_the_sessions_that_were_active(cli, store):
    store("short", dialogue(2))
    with serving("All of it.") as (server, _, summarize):
        assert not cli(*summarize, "--whole", "--updated-since", "2999-01-01").out
        assert "Give a time" in cli(*summarize, "--updated-since", "today", status=2).err
        out, err = cli(*summarize, "--whole", "--updated-since", "2020-01-01T09:00Z")
    key = {"tenant": "local", "user": "me", "source": "default", "conversation": "short"}
    assert json.loads(out) == {**key, "summary": "All of it."}
    assert "1 up to date" in err
    assert ["a2" in prompt.messages[-1].text for prompt in server.prompts] == [True]


def test_summarize_gives_its_rate_limits_to_the_model(cli, store, monkeypatch):
    models = []

    def watched(*arguments, **options):
        models.append(model_for(*arguments, **options))
        return models[-1]

    store("a", dialogue(20))
    monkeypatch.setattr("runtime.cli.model_arguments.model_for", watched)
    with serving("A summary.") as (_, _, summarize):
        printed = cli(*summarize, "--requests-per-minute", "60", "--tokens-per-minute", "90000")
    assert "1 up to date" in printed.out
    assert models[0].rate_limit == RateLimit(requests_per_minute=60, tokens_per_minute=90000)


def test_summarize_takes_the_tenants_in_turn(cli, store):
    for name in "abc":
        store(name, dialogue(20), "--tenant", "big")
    store("a", dialogue(20, 100), "--tenant", "small")
    with serving("A summary.") as (server, _, summarize):
        cli(*summarize, "--jobs", "1")
    assert ["q100" in prompt.messages[-1].text for prompt in server.prompts] == [0, 1, 0, 0]


def test_summarize_sends_nothing_of_a_tenant_that_is_filtered_out(cli, store):
    store("a", dialogue(20, 100), "--tenant", "aaa")
    store("b", dialogue(20))
    Path("behind").write_text(cli("export").out.replace('"turns":20', '"turns":20,"cut":10'))
    cli("import", "behind")
    with serving("A summary.") as (server, _, summarize):
        cli(*summarize, "--tenant", "local")
    assert ["q100" in prompt.messages[-1].text for prompt in server.prompts] == [False]


@pytest.mark.slow
def test_ctrl_c_stops_summarize_and_keeps_what_was_written(cli, store):
    for name in "abc":
        store(name, dialogue(20))
    with serving(["Kept.", Stall()]) as (server, portal, summarize):
        # A shell's background job ignores SIGINT and passes that on.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            process = subprocess.Popen(
                [*PROGRAM, *summarize, "--jobs", "1"], stderr=subprocess.PIPE
            )
        finally:
            signal.signal(signal.SIGINT, previous)
        with process:
            portal.call(server.wait_for_calls, 2)
            process.send_signal(signal.SIGINT)
            assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    with serving("The rest.") as (server, _, summarize):
        assert "3 up to date" in cli(*summarize).out
    assert len(server.prompts) == 2


def test_usage_prints_the_same_charges_in_each_format_and_after_an_import(cli):
    async def talk():
        async with open_runtime(Agent(ScriptedModel("a b")), storage="sqlite:///chats.db") as rt:
            for user in ("ann", "=1+1"):
                await rt.scope("acme", user).session("chat").send("q")

    anyio.run(talk)
    assert [line.split() for line in cli("usage").out.splitlines()] == [
        ["TENANT", "CALLS", "INPUT", "OUTPUT", "CACHED", "ESTIMATED"],
        ["acme", "2", "2", "4", "0", "0"],
    ]
    as_csv = "usage", "--by", "user", "--by", "model", "--format", "csv"
    assert cli(*as_csv).out.splitlines() == [
        "tenant,user,model,calls,input_tokens,output_tokens,cached_tokens,estimated_tokens",
        "acme,'=1+1,scripted,1,1,2,0,0",
        "acme,ann,scripted,1,1,2,0,0",
    ]
    row = json.loads(cli("usage", "--tenant", "acme", "--user", "ann", "--format", "json").out)
    assert (row["calls"], row["usage"]["output_tokens"]) == (1, 2)
    assert not cli("usage", "--until", "2000-01-01", "--by", "day", "--format", "json").out
    assert "such as 2027-01-31" in cli("usage", "--since", "May", status=2).err

    cli("export", "-o", "all.jsonl")
    copy = "--storage", "sqlite:///copy.db"
    for _ in range(2):
        assert "Rows of charges: 3." in cli("import", "all.jsonl", *copy).out
    assert cli(*as_csv, *copy).out == cli(*as_csv).out
