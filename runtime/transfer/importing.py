"""Bring the sessions of a file into a storage, each whole or not at all."""

import secrets
from collections.abc import Iterator
from io import BufferedReader
from itertools import chain
from typing import Literal

from runtime.errors import ConflictError, InvalidInputError
from runtime.storage.base import Storage
from runtime.storage.restore import IfUnchanged
from runtime.transfer.charges import ExportedCharges
from runtime.transfer.containers import SQLITE_START, ZIP_START, read_sqlite, read_zip
from runtime.transfer.documents import BadLineError, read_documents
from runtime.transfer.exported import ExportedSession, is_header, read_exported
from runtime.transfer.formats import Finder
from runtime.transfer.left_out import LeftOut
from runtime.transfer.plain import Destination, PlainSession, name_sessions
from runtime.transfer.snapshots import take_snapshot
from runtime.values.records import now

Incoming = ExportedSession | PlainSession | ExportedCharges


def read_sessions(
    file: BufferedReader, to: Destination | None = None, left_out: LeftOut | None = None
) -> Iterator[Incoming]:
    """Give each session once all of it is known to be good. Raise `BadLineError` at a bad one."""
    left_out = left_out or LeftOut()
    for start, read in ((ZIP_START, read_zip), (SQLITE_START, read_sqlite)):
        if file.peek(len(start)).startswith(start):
            return name_sessions(read(file, left_out), to or Destination())
    documents = read_documents(file)
    if (first := next(documents, None)) is None:
        raise BadLineError(1, "The file is empty")
    if not is_header(first.value):
        found = Finder(left_out).conversations(chain([first], documents))
        return name_sessions(found, to or Destination())
    if to is not None:
        raise InvalidInputError(
            "An export names its own sessions. "
            "Leave out --tenant, --user, --source and --conversation."
        )
    return read_exported(chain([first], documents))


async def restore_charges(storage: Storage, charges: ExportedCharges) -> None:
    """Raise `ConflictError` if they name users, and a process is alive that cannot erase those."""
    if charges.names_users():
        await _check_format_1_is_gone(storage, "They name users", "erase")
    await storage.settle_charges(now())  # Or counts that the file has too would be added on top.
    await storage.restore_charges(charges.rows)


async def restore(
    storage: Storage, incoming: ExportedSession | PlainSession
) -> Literal["new", "updated", "unchanged"]:
    """Store what is new. Raise `ConflictError` if the session has diverged or is in use."""
    stored = await take_snapshot(storage, incoming.key)
    if not (writes := incoming.changes(stored)):
        return "unchanged"
    write = IfUnchanged(incoming.key, stored.session if stored else None, writes)
    if incoming.needs_format_2():
        await _check_format_1_is_gone(storage, "It has notes or message parts", "read")
    # An import claims no turn, so its process needs no heartbeat.
    [outcome] = await storage.commit(secrets.randbits(63), [write])
    if outcome.error is not None:
        raise outcome.error
    return "updated" if stored else "new"


async def _check_format_1_is_gone(storage: Storage, what: str, verb: str) -> None:
    process = secrets.randbits(63)
    beat = await storage.beat(process)
    await storage.retire(process)
    if beat.oldest_version < 2:
        raise ConflictError(
            f"{what}, which an older session-runtime that is using this "
            f"database cannot {verb}. Upgrade that process, and import it again. If the process "
            "crashed, first let a runtime run for 15 s, so that it is forgotten."
        )
