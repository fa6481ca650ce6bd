"""The floor: post the history from memory, parse each data line, and store nothing."""

import json
from contextlib import asynccontextmanager

import aiohttp


@asynccontextmanager
async def connect(args, _database):
    histories = {}

    async def ask(session, question, show):
        messages = histories.setdefault(session, [])
        messages.append({"role": "user", "content": question})
        body = {"model": "scripted", "stream": True, "messages": messages}
        pieces = []
        async with client.post(f"{args.url}/chat/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    for choice in json.loads(line[6:])["choices"]:
                        if piece := choice["delta"].get("content"):
                            pieces.append(piece)
                            show(piece)
        messages.append({"role": "assistant", "content": "".join(pieces)})

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
        yield ask
