"""The command line. Each command is a module with `run(args)`, imported only when chosen."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from runtime.cli.arguments import parser
from runtime.errors import InvalidInputError, SessionRuntimeError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    if argv is None:
        _restart_in_utf8_if_ascii()
    args = parser().parse_args(argv)
    from runtime.cli.terminal import complain

    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    status: int
    try:
        status = import_module(f"runtime.cli.{args.module}").run(args)
        sys.stdout.flush()
    except* BrokenPipeError:
        # The reader has had enough, as `head` does. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except* KeyboardInterrupt:
        status = 130
    except* (SessionRuntimeError, OSError) as group:
        # Tasks that fail together have one cause, so the first speaks for all.
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        complain(error)
        status = 2 if isinstance(error, InvalidInputError) else 1
    return status


def _restart_in_utf8_if_ascii() -> None:
    """Take an ASCII locale for UTF-8, as Python does by default for the C locale.

    Only UTF-8 mode reaches arguments, variables, file names, streams and child processes alike,
    and it can be chosen only as the interpreter starts.
    """
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        command = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, command, {**os.environ, "PYTHONUTF8": "1"})
