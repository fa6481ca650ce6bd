"""Write sessions as JSON Lines, in order of key, with one in memory at a time, then charges."""

from collections.abc import Callable
from contextlib import aclosing
from typing import IO

from runtime.storage.base import DamagedError, Storage
from runtime.transfer.attachments import AttachmentLine, read_blobs
from runtime.transfer.charges import read_charges
from runtime.transfer.lines import HEADER, EndLine, SessionLine, TurnLine, to_json
from runtime.transfer.snapshots import scan_all, take_snapshot


async def export(
    storage: Storage,
    file: IO[bytes],
    owner: tuple[str, ...] = (),
    on_damage: Callable[[DamagedError], object] | None = None,
) -> int:
    """Return the number of sessions written. With `on_damage`, go on past a damaged one."""
    file.write(f"{to_json(HEADER)}\n".encode())
    count = 0
    async with aclosing(scan_all(storage, owner)) as sessions:
        async for listed in sessions:
            try:
                snapshot = await take_snapshot(storage, listed.key)
                blobs = await read_blobs(storage, snapshot) if snapshot else None
            except DamagedError as error:
                if on_damage is None:
                    raise
                on_damage(error)
                continue
            if snapshot and blobs is not None:
                file.write(SessionLine.of(snapshot.session, snapshot.marks, len(blobs)).encode())
                file.writelines(TurnLine.of(turn).encode() for turn in snapshot.turns)
                file.writelines(AttachmentLine.of(*each).encode() for each in blobs.items())
                count += 1
    charges = 0
    async with aclosing(read_charges(storage, owner)) as lines:
        async for line in lines:
            file.write(line.encode())
            charges += 1
    file.write(EndLine(type="end", sessions=count, charges=charges).encode())
    return count
