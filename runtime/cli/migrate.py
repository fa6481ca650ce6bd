"""`migrate`: bring a database to the current schema, and do nothing else."""

from argparse import Namespace

import anyio

from runtime.errors import InvalidInputError
from runtime.storage.urls import open_storage


def run(args: Namespace) -> int:
    anyio.run(_migrate, args.storage)
    return 0


async def _migrate(url: str) -> None:
    async with open_storage(url) as storage:
        migration = storage.migration
    if migration is None:
        raise InvalidInputError("memory:// has no schema. Name a database with --storage.")
    print(f"Schema version: found {migration.found}, reached {migration.reached}.")
