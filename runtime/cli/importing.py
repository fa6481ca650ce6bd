"""`import`: read an export, or a history from elsewhere."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import fields
from io import BufferedReader
from itertools import chain, islice
from typing import cast

import anyio

from runtime.cli.stored import label
from runtime.cli.terminal import complain, one_line
from runtime.errors import ConflictError
from runtime.storage.base import DamagedError
from runtime.storage.urls import open_storage
from runtime.transfer.charges import ExportedCharges
from runtime.transfer.documents import describe_line
from runtime.transfer.importing import Incoming, read_sessions, restore, restore_charges
from runtime.transfer.left_out import LeftOut
from runtime.transfer.plain import Destination, PlainSession

_RESULTS = ("new", "updated", "unchanged", "left alone")


def run(args: Namespace) -> int:
    given = {each.name: part for each in fields(Destination) if (part := getattr(args, each.name))}
    stdin = nullcontext(cast(BufferedReader, sys.stdin.buffer)) if args.file == "-" else None
    with stdin or open(args.file, "rb") as file:
        left_out = LeftOut()
        sessions = read_sessions(file, Destination(**given) if given else None, left_out)
        # A file that is bad from the start should leave no new database behind.
        first = list(islice(sessions, 1))
        return anyio.run(_import, args.storage, chain(first, sessions), left_out)


async def _import(url: str, sessions: Iterable[Incoming], left_out: LeftOut) -> int:
    counts: Counter[str] = Counter()
    async with open_storage(url) as storage:
        try:
            for incoming in sessions:
                if isinstance(incoming, ExportedCharges):
                    await restore_charges(storage, incoming)
                    counts["charges"] += len(incoming.rows)
                    continue
                try:
                    result = await restore(storage, incoming)
                except (ConflictError, DamagedError) as error:
                    where = describe_line(incoming.line)
                    complain(f"{where}: {label(incoming.key)} is left alone. {error}")
                    counts["left alone"] += 1
                    continue
                counts[result] += 1
                if isinstance(incoming, PlainSession):  # Its name may be of our making.
                    print(f"{result} {label(incoming.key)}")
        finally:
            print(f"Sessions: {', '.join(f'{counts[each]} {each}' for each in _RESULTS)}.")
            if counts["charges"]:
                print(f"Rows of charges: {counts['charges']}.")
            for line in left_out.lines():
                print(one_line(line), file=sys.stderr)
    return 1 if counts["left alone"] else 0
