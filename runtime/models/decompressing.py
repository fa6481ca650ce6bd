"""A response that was compressed although we asked for none, as some gateways do."""

import zlib

from anyio.lowlevel import checkpoint

from runtime.errors import ErrorKind, ModelError
from runtime.values.model import Response

_PIECE_BYTES = 64 * 1024
# These window bits take a gzip or a zlib header.
_WINDOW_BITS = zlib.MAX_WBITS | 32


class GzipResponse:
    """Gives the body in bounded pieces, so that the limits on a reply's size still hold."""

    def __init__(self, response: Response) -> None:
        self.status = response.status
        self.headers = response.headers
        self._response = response
        self._decoder = zlib.decompressobj(_WINDOW_BITS)

    async def read(self) -> bytes:
        while True:
            await checkpoint()  # A small body can expand into many pieces.
            left = self._decoder.unconsumed_tail
            if self._decoder.eof:  # A gateway may compress each event as a member of its own.
                left, self._decoder = self._decoder.unused_data, zlib.decompressobj(_WINDOW_BITS)
            compressed = left or await self._response.read()
            try:
                piece = self._decoder.decompress(compressed, _PIECE_BYTES)
            except zlib.error as error:
                raise ModelError(
                    f"The compressed answer is damaged: {error}.", kind=ErrorKind.UNAVAILABLE
                ) from None
            if piece or not compressed:
                return piece


def decompressed(response: Response) -> Response:
    is_compressed = response.headers.get("content-encoding", "").lower() in ("gzip", "deflate")
    return GzipResponse(response) if is_compressed else response
