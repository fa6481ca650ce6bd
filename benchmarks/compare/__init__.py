"""CPU of a streamed turn here, in a bare aiohttp loop, and in three frameworks."""
