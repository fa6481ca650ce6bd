"""`usage`: print the charges, as a table, JSON or CSV."""

import csv
import sys
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import anyio

from runtime.cli.stored import existing, owner_of, print_json, print_table
from runtime.metering.report import ChargeQuery, report
from runtime.storage.urls import open_storage
from runtime.values.charges import Charge
from runtime.values.records import now

_FIGURES = ("calls", "input_tokens", "output_tokens", "cached_tokens", "estimated_tokens")
# A spreadsheet would run a cell that begins with one of these as a formula.
_FORMULA = ("=", "+", "-", "@")


def run(args: Namespace) -> int:
    owner_of(args)
    query = ChargeQuery.parse(args.tenant, args.user, args.since, args.until, args.by or [])
    charges = anyio.run(_read, existing(args.storage), query)
    fields = ("tenant", *query.by)
    if args.format == "json":
        for charge in charges:
            print_json(asdict(charge))
    elif args.format == "csv":
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow([*fields, *_FIGURES])
        writer.writerows(map(_as_text, _cells(charge, fields)) for charge in charges)
    else:
        headings = [name.removesuffix("_tokens").upper() for name in (*fields, *_FIGURES)]
        rows = (["-" if c is None else str(c) for c in _cells(each, fields)] for each in charges)
        print_table([headings, *rows])
    return 0


async def _read(url: str, query: ChargeQuery) -> list[Charge]:
    async with open_storage(url, create=False) as storage:
        await storage.settle_charges(now())
        return await report(storage.charges, query)


def _cells(charge: Charge, fields: tuple[str, ...]) -> list[Any]:
    estimated = charge.estimated.input_tokens + charge.estimated.output_tokens
    labels = (getattr(charge, name) for name in fields)
    return [*labels, charge.calls, *asdict(charge.usage).values(), estimated]


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA) else cell
