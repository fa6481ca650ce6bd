"""How commands reach a database."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len, set_cell_size

from runtime.errors import InvalidInputError, StorageError
from runtime.transfer.lines import to_json
from runtime.values.keys import SessionKey


def database_file(url: str) -> Path | None:
    location = url.removeprefix("sqlite:///")
    return None if location == url else Path(location).expanduser().absolute()


def existing(url: str) -> str:
    """Return `url`, unless opening it would create a database."""
    if (path := database_file(url)) and not path.exists():
        raise StorageError(f"There is no database at {path}. Name one with --storage.")
    return url


def owner_of(args: Namespace) -> tuple[str, ...]:
    if args.user and not args.tenant:
        raise InvalidInputError("--user needs --tenant, since each tenant names its own users.")
    return tuple(part for part in (args.tenant, args.user) if part)


def print_json(value: Any) -> None:
    """JSON is UTF-8, whatever the locale."""
    sys.stdout.buffer.write(f"{to_json(value)}\n".encode())


def print_table(rows: Sequence[Sequence[str]]) -> None:
    # Rich's table would fold or crop names, and they have to be copied whole.
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())


def label(key: SessionKey) -> str:
    return f"{key.tenant}/{key.user}/{key.source}/{key.conversation}"
