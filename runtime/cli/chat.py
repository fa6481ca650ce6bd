"""`chat`: a stored conversation in the terminal.

The runtime has a thread of its own. That leaves the main one to `input`, with its line
editing, and to signals.
"""

import signal
import sys
from argparse import Namespace
from contextlib import suppress
from functools import partial

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal
from rich.console import Console

from runtime import (
    Agent,
    Session,
    SessionRuntimeError,
    TurnCancelledError,
    TurnStatus,
    open_runtime,
)
from runtime.cli.model_arguments import chosen_model
from runtime.cli.terminal import complain, open_console, printable

_PROMPT = "> "
_TURNS_SHOWN = 10
_QUEUED = (
    "[queued behind an earlier turn, which is still running or waits for a decision; "
    "Ctrl-C cancels this one]"
)


def run(args: Namespace) -> int:
    with suppress(ImportError):
        if sys.stdin.isatty():
            import readline  # noqa: F401  Importing it gives `input` editing and history.

    agent = Agent(chosen_model(args), system=args.system)
    console = open_console()
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(open_runtime(agent, storage=args.storage)) as rt,
    ):
        scope = portal.call(
            partial(rt.scope, tenant=args.tenant, user=args.user, source=args.source)
        )
        chat = portal.call(scope.session, args.conversation)
        # A pipe gets the replies and nothing else.
        notes = console if sys.stdin.isatty() and sys.stdout.isatty() else open_console(stderr=True)
        if sys.stdin.isatty():
            portal.call(_show_history, notes, chat)
            notes.print("Ctrl-C cancels a reply. Ctrl-D or /exit leaves.", style="dim")
        return _converse(console, notes, portal, chat)


async def _show_history(console: Console, chat: Session) -> None:
    for message in await chat.history(limit=_TURNS_SHOWN):
        text = printable(message.text)
        if message.role == "user":
            status = "" if message.status == "completed" else f"  [{message.status}]"
            console.print(f"{_PROMPT}{text}{status}", style="bold", soft_wrap=True)
        elif text:
            console.print(text, soft_wrap=True)


def _converse(console: Console, notes: Console, portal: BlockingPortal, chat: Session) -> int:
    status = 0
    while True:
        try:
            if sys.stdin.isatty() and notes is not console:
                notes.print(_PROMPT, end="")
            text = input(_PROMPT if notes is console else "")
            if text.strip() == "/exit":
                return status
            if text.strip():
                _ask(console, notes, portal, chat, text)
        except EOFError:
            if sys.stdin.isatty():
                notes.print()
            return status
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            notes.print("\nCtrl-D or /exit leaves.", style="dim")
        except TurnCancelledError:
            notes.print("[cancelled]", style="dim")
        except SessionRuntimeError as error:
            complain(error)
            status = 1


def _ask(
    console: Console, notes: Console, portal: BlockingPortal, chat: Session, text: str
) -> None:
    # A handler, since a KeyboardInterrupt could land between starting a turn and watching it.
    stop = portal.call(anyio.Event)
    previous = signal.signal(signal.SIGINT, lambda *_: portal.call(stop.set))
    try:
        portal.call(_stream, console, notes, chat, text, stop)
    finally:
        signal.signal(signal.SIGINT, previous)


async def _stream(
    console: Console, notes: Console, chat: Session, text: str, stop: anyio.Event
) -> None:
    turn = await chat.start(text)
    if turn.status is TurnStatus.QUEUED:
        notes.print(_QUEUED, style="dim", soft_wrap=True)

    async def cancel_on_request() -> None:
        await stop.wait()
        await turn.cancel()

    shown = False
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel_on_request)
        with suppress(SessionRuntimeError):  # `result` raises it again, outside the group.
            async for piece in turn.text():
                print(printable(piece), end="", file=console.file, flush=True)
                shown = True
        tasks.cancel_scope.cancel()
    if shown:
        console.print()
    await turn.result()
