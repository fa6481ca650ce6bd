"""Showing text that users, models and servers wrote."""

from rich.console import Console

# Without ESC and the C1 controls, no escape sequence can form, even across pieces.
_CONTROLS = {
    code: "" if chr(code) == "\r" else "\ufffd"
    for code in (*range(0x20), *range(0x7F, 0xA0))
    if chr(code) not in "\n\t"
}


def printable(text: str) -> str:
    return text.translate(_CONTROLS)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def open_console(*, stderr: bool = False) -> Console:
    """Return a console that reads no str as markup."""
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def complain(error: BaseException | str, console: Console | None = None) -> None:
    console = console or open_console(stderr=True)
    console.print(f"error: {one_line(str(error))}", style="red", soft_wrap=True)
