"""CPU and delay of a streamed turn here, in a bare aiohttp loop, and in other frameworks."""
