"""`export`: write sessions as JSON Lines."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from tempfile import mkstemp
from typing import IO

import anyio

from runtime.cli.stored import database_file, existing, owner_of
from runtime.cli.terminal import complain
from runtime.errors import InvalidInputError
from runtime.storage.base import DamagedError
from runtime.storage.urls import open_storage
from runtime.transfer.exporting import export


def run(args: Namespace) -> int:
    owner, url = owner_of(args), existing(args.storage)
    with _open(args.output, database_file(url)) as file:
        count, left_out = anyio.run(_export, url, file, owner)
    for error in left_out:
        complain(f"One session is left out. {error}")
    if not count and not left_out:
        print("No session matched, so the export is empty.", file=sys.stderr)
    elif args.output != "-":
        print(f"Sessions exported: {count}.", file=sys.stderr)
    return 1 if left_out else 0


async def _export(
    url: str, file: IO[bytes], owner: tuple[str, ...]
) -> tuple[int, list[DamagedError]]:
    left_out: list[DamagedError] = []
    async with open_storage(url, create=False) as storage:
        return await export(storage, file, owner, left_out.append), left_out


def _open(name: str, database: Path | None) -> AbstractContextManager[IO[bytes]]:
    if name == "-":
        return nullcontext(sys.stdout.buffer)
    path = Path(name)
    if not path.parent.is_dir():
        raise InvalidInputError(f"There is no folder {path.parent}. Create it first.")
    if path.exists():
        if database and path.samefile(database):
            raise InvalidInputError("--output is the database itself. Name another file.")
        if not path.is_file():  # A pipe or a device must not be replaced.
            return path.open("wb")
    return _replacing(path.resolve())


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    descriptor, draft = mkstemp(dir=path.parent, prefix=".export-")
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
