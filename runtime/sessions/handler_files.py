"""Bounds the bytes of attachments that handlers hold in memory.

The built-in loop reads them inside a slot. A framework wants them in its messages before it asks
for one, so every turn in the queue would hold its files. A turn that reads much therefore takes a
place, and keeps it until its body ends.
"""

import anyio

from runtime.agent.caller import ModelCaller
from runtime.errors import OverloadedError
from runtime.scheduler.places import Place
from runtime.values.messages import AttachmentRef

# This much needs no place. It is what a question's text may have by default.
_FREE_BYTES = 2**20
# Those who hold the places may be waiting for this turn, so the wait must end.
_MAX_WAIT = 120.0


class HandlerFiles:
    def __init__(self, caller: ModelCaller) -> None:
        self._caller = caller
        self._sizes: dict[str, int] = {}
        self._place: Place | None = None

    async def read(self, ref: AttachmentRef) -> bytes | None:
        caller = self._caller
        self._sizes[ref.id] = ref.size
        if sum(self._sizes.values()) > _FREE_BYTES:
            if self._place is None:
                self._place = caller.resources.file_holders.request(
                    caller.payer.tenant, caller.payer.user
                )
            granted = self._place.granted
            with anyio.move_on_after(_MAX_WAIT):
                await granted.wait()
            if not granted.is_set():
                raise OverloadedError(
                    "Too many turns hold large attachments in memory. "
                    "Try again, or raise Limits.max_concurrency."
                )
        return await caller.read_blob(ref.id)

    def release(self) -> None:
        if self._place is not None:
            self._caller.resources.file_holders.release(self._place)
            self._place = None
