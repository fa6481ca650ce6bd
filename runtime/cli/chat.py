"""`chat`: a stored conversation in the terminal.

The runtime has a thread of its own. That leaves the main one to `input`, with its line
editing, and to signals.
"""

import signal
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal
from rich.console import Console

from runtime import (
    Agent,
    Attachment,
    InvalidInputError,
    Limits,
    Session,
    SessionRuntimeError,
    Turn,
    TurnCancelledError,
    TurnStatus,
    open_runtime,
)
from runtime.cli.model_arguments import chosen_model
from runtime.cli.terminal import complain, open_console, printable
from runtime.values.attachments import check_attachments, detect_media_type

_PROMPT = "> "
_TURNS_SHOWN = 10
_QUEUED = (
    "[queued behind an earlier turn, which is still running or waits for a decision; "
    "Ctrl-C cancels this one]"
)
_EDITING = (
    "/retry asks your last question again, and /edit TEXT replaces it. "
    "/fork NAME goes on in a copy."
)

_Start = Callable[[], Awaitable[Turn]]


def run(args: Namespace) -> int:
    with suppress(ImportError):
        if sys.stdin.isatty():
            import readline  # noqa: F401  Importing it gives `input` editing and history.

    files: list[Attachment] = []
    for path in args.attach:
        _attach(files, path)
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
            notes.print("/attach FILE adds an image or a PDF to your next message.", style="dim")
            notes.print(_EDITING, style="dim")
            notes.print("Ctrl-C cancels a reply. Ctrl-D or /exit leaves.", style="dim")
        return _converse(console, notes, portal, chat, files)


def _attach(files: list[Attachment], given: str) -> None:
    limits = Limits()
    try:
        path = Path(given).expanduser()
        if not path.is_file():
            raise InvalidInputError("There is no such file.")
        if path.stat().st_size > limits.max_attachment_bytes:
            raise InvalidInputError(f"It has more than {limits.max_attachment_bytes} bytes.")
        data = path.read_bytes()
        if not (media_type := detect_media_type(data)):
            raise InvalidInputError("It is no PNG, JPEG, GIF, WebP or PDF.")
        files[:] = check_attachments([*files, Attachment(data, media_type, name=path.name)], limits)
    except (OSError, RuntimeError, InvalidInputError) as error:  # RuntimeError: no such ~user.
        raise InvalidInputError(f"Cannot attach {given!r}: {error}") from None


async def _show_history(console: Console, chat: Session) -> None:
    for message in await chat.history(limit=_TURNS_SHOWN):
        names = [ref.placeholder for ref in message.attachments if message.role == "user"]
        text = printable(" ".join([*names, message.text]))
        if message.role == "user":
            status = "" if message.status == "completed" else f"  [{message.status}]"
            console.print(f"{_PROMPT}{text}{status}", style="bold", soft_wrap=True)
        elif text:
            console.print(text, soft_wrap=True)


def _converse(
    console: Console, notes: Console, portal: BlockingPortal, chat: Session, files: list[Attachment]
) -> int:
    status = 0
    while True:
        try:
            if sys.stdin.isatty() and notes is not console:
                notes.print(_PROMPT, end="")
            text = input(_PROMPT if notes is console else "")
            if text.strip() == "/exit":
                return status
            command, _, rest = text.strip().partition(" ")
            # Piped text may be anyone's, so it cannot make us read a file or hide a turn.
            command = command if sys.stdin.isatty() else ""
            if command == "/attach":
                _attach(files, rest.strip().strip("'\""))
                notes.print(printable(files[-1].ref.placeholder), style="dim")
            elif command == "/retry":
                _ask(console, notes, portal, partial(chat.start_regenerating, _number(rest)))
            elif command == "/edit":
                sent, files = files, []
                _ask(console, notes, portal, partial(_edit, chat, rest.strip(), sent))
            elif command == "/fork":
                chat = portal.call(chat.fork, rest.strip())
                notes.print(f"[now in {printable(chat.key.conversation)}]", style="dim")
            elif text.strip() or files:
                sent, files = files, []
                _ask(console, notes, portal, partial(chat.start, text, attachments=sent))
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


def _number(given: str) -> int | None:
    try:
        return int(given) if given.strip() else None
    except ValueError:
        raise InvalidInputError("/retry takes nothing, or the number of a turn.") from None


async def _edit(chat: Session, text: str, files: list[Attachment]) -> Turn:
    asked = [each for each in await chat.history(limit=_TURNS_SHOWN) if each.role == "user"]
    if not asked:
        raise InvalidInputError("There is no question to edit yet.")
    return await chat.start(text, attachments=files, replace=asked[-1].turn)


def _ask(console: Console, notes: Console, portal: BlockingPortal, start: _Start) -> None:
    # A handler, since a KeyboardInterrupt could land between starting a turn and watching it.
    stop = portal.call(anyio.Event)
    previous = signal.signal(signal.SIGINT, lambda *_: portal.call(stop.set))
    try:
        portal.call(_stream, console, notes, start, stop)
    finally:
        signal.signal(signal.SIGINT, previous)


async def _stream(console: Console, notes: Console, start: _Start, stop: anyio.Event) -> None:
    turn = await start()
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
