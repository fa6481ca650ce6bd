import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream

from runtime import Agent, Tool, open_runtime
from runtime.testing import HttpError, ScriptedModel, ScriptedServer, Stall, ToolCall
from tests.files import pdf, png

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"  # The chat has a process, and so a loop, of its own.


@pytest.fixture(autouse=True)
def _scratch_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def command(server, *extra):
    chat = [sys.executable, "-m", "runtime", "chat"]
    return [*chat, "--base-url", server.base_url, "--model", "m", *extra]


@asynccontextmanager
async def chatting(server):
    # A shell's background job ignores SIGINT and passes that on, but a handler is not inherited.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    keyboard, terminal = os.openpty()
    try:
        process = await anyio.open_process(
            command(server), stdin=terminal, stderr=subprocess.STDOUT
        )
    finally:
        signal.signal(signal.SIGINT, previous)
        os.close(terminal)
    async with process, await anyio.open_file(keyboard, "wb", buffering=0) as keys:
        output = BufferedByteReceiveStream(process.stdout)
        with anyio.fail_after(60):
            yield process, keys.write, lambda text: output.receive_until(text, 10_000)


def said(prompt):
    return [message.text for message in prompt.messages]


@pytest.mark.slow
async def test_ctrl_c_cancels_the_reply_and_keeps_the_chat():
    async with (
        ScriptedServer([["Once upon", Stall()], "The end."]) as server,
        chatting(server) as (process, press, expect),
    ):
        await press(b"a story\n")
        await expect(b"Once upon")
        process.send_signal(signal.SIGINT)
        await expect(b"[cancelled]")
        await server.wait_for_no_streams()

        await expect(b"> ")
        process.send_signal(signal.SIGINT)
        await expect(b"/exit leaves")

        await press(b"go on\n/exit\n")
        await expect(b"The end.")
        assert await process.wait() == 0
    assert said(server.prompts[1]) == ["a story", "Once upon", "go on"]


@pytest.mark.slow
async def test_piped_lines_are_stored_and_only_inert_replies_are_printed():
    async with ScriptedServer() as server:
        first = await anyio.run_process(command(server), input=b"[/b] \x1b[2J :cat:\n\n")
        second = await anyio.run_process(command(server, "--system", "Be brief."), input=b"\xffb")
    assert first.stdout.decode() == "You said: [/b] \ufffd[2J :cat:\n"
    assert second.stdout.decode() == "You said: \ufffdb\n"
    assert first.stderr == second.stderr == b""
    text = "[/b] \x1b[2J :cat:"
    assert said(server.prompts[1]) == ["Be brief.", text, f"You said: {text}", "\ufffdb"]


async def test_a_failed_turn_is_one_line_and_the_chat_goes_on():
    async with ScriptedServer([HttpError(401), "Fine."]) as server:
        run = await anyio.run_process(command(server), input=b"a\nb\n", check=False)
    [line] = run.stderr.splitlines()
    assert line.startswith(b"error: ")
    assert b"Fine." in run.stdout
    assert run.returncode == 1


@pytest.mark.slow
async def test_a_file_that_is_no_database_is_one_line():
    await anyio.Path("chats.db").write_text("These are my notes. " * 50)
    async with ScriptedServer() as server:
        run = await anyio.run_process(command(server), input=b"a\n", check=False)
    [line] = run.stderr.splitlines()
    assert line.startswith(b"error: ")
    assert run.returncode == 1


@pytest.mark.slow
async def test_a_turn_behind_one_that_waits_for_a_decision_says_that_it_is_queued():
    tool = Tool.from_schema("pick_date", "Ask for a date.", {"type": "object"})
    agent = Agent(ScriptedModel([ToolCall("c1", "pick_date", "{}")]), tools=[tool])
    async with open_runtime(agent, storage="sqlite:///chats.db") as rt:
        earlier = await rt.scope("local", "me", "default").session("default").start("Book it")
        assert await earlier.pending()
        async with ScriptedServer() as server, chatting(server) as (process, press, expect):
            await press(b"first\n")
            await expect(b"[queued behind an earlier turn")
            process.send_signal(signal.SIGINT)
            await expect(b"[cancelled]")
            await press(b"/exit\n")
            assert await process.wait() == 0
        assert await earlier.pending()


@pytest.mark.slow
async def test_a_file_that_is_attached_goes_with_the_next_message_only(tmp_path):
    (tmp_path / "my photo.png").write_bytes(png())
    (tmp_path / "notes.png").write_text("Not an image.")
    async with ScriptedServer(["Noise.", "Bye."]) as server, chatting(server) as (_, press, expect):
        await press(b"/attach notes.png\n/attach gone.png\n/attach 'my photo.png'\n")
        for shown in (b"It is no PNG", b"no such file", b"[image: my photo.png]"):
            await expect(shown)
        await press(b"What is it?\nThanks.\n/exit\n")
        await expect(b"Bye.")
    assert [len(message.attachments) for message in server.prompts[1].messages] == [1, 0, 0]
    assert [*server.prompts[1].attachments.values()] == [png()]


@pytest.mark.slow
async def test_a_pipe_attaches_by_the_flag_and_never_by_its_text(tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf())
    (tmp_path / "private.png").write_bytes(png())
    async with ScriptedServer(["Blank."]) as server:
        await anyio.run_process(command(server, "--attach", "a.pdf"), input=b"/attach private.png")
    assert said(server.prompts[0]) == ["/attach private.png"]
    assert [*server.prompts[0].attachments.values()] == [pdf()]
    history = await anyio.run_process([sys.executable, "-m", "runtime", "history", "default"])
    assert b"a.pdf]\n    /attach private.png" in history.stdout


@pytest.mark.slow
async def test_a_question_is_retried_and_edited_and_the_chat_goes_on_in_a_fork():
    replies = ["One.", "Two.", "Three.", "Four."]
    async with ScriptedServer(replies) as server, chatting(server) as (process, press, expect):
        await press(b"/retry\nfirst\n/retry x\n/retry\n/edit better\n/fork b\nnext\n/exit\n")
        for shown in (b"no recent question", b"number of a turn", b"[now in b]", b"Four."):
            await expect(shown)
        await process.wait()
    asked = [["first"], ["first"], ["better"], ["better", "Three.", "next"]]
    assert [said(prompt) for prompt in server.prompts] == asked
    history = [sys.executable, "-m", "runtime", "history", "default"]
    live = (await anyio.run_process(history)).stdout
    assert b"better" in live
    assert b"first" not in live
    assert b"next" not in live
    assert b"[replaced by 3]" in (await anyio.run_process([*history, "--replaced"])).stdout
