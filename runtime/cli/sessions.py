"""`sessions`: list what a database holds."""

from argparse import Namespace
from dataclasses import asdict

import anyio

from runtime.cli.stored import existing, owner_of, print_json, print_table
from runtime.cli.terminal import one_line
from runtime.storage.urls import open_storage
from runtime.transfer.snapshots import scan_all
from runtime.values.records import to_datetime

_HEADINGS = ("TENANT", "USER", "SOURCE", "CONVERSATION", "TURNS", "UPDATED (UTC)", "TITLE")


def run(args: Namespace) -> int:
    anyio.run(_list, owner_of(args), existing(args.storage), args.json)
    return 0


async def _list(owner: tuple[str, ...], url: str, as_json: bool) -> None:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    async with open_storage(url, create=False) as storage:
        async for session in scan_all(storage, owner):
            key, updated_at = asdict(session.key), to_datetime(session.updated_at)
            if as_json:
                fields = {
                    "title": session.title,
                    "turns": session.last_turn,
                    "created_at": to_datetime(session.created_at),
                    "updated_at": updated_at,
                    "usage": asdict(session.usage),
                }
                print_json(key | fields)
            else:
                when, title = f"{updated_at:%Y-%m-%d %H:%M}", one_line(session.title or "")
                rows.append((*key.values(), str(session.last_turn), when, title))
    if not as_json:
        print_table(rows)
