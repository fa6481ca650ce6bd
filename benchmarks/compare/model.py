"""The scripted model, in a process of its own. It prints its URL."""

import json
import sys
from types import SimpleNamespace

import anyio

from benchmarks import harness
from benchmarks.compare import work
from runtime.testing import ScriptedServer


async def serve(args):
    def script(prompt):
        return work.answer([(said.role, said.text) for said in prompt.messages], args.chunks)

    async with ScriptedServer(script, chunk_delay=args.chunk_delay, record=False) as server:
        print(server.base_url, flush=True)
        await anyio.sleep_forever()


if __name__ == "__main__":
    harness.contend(serve, SimpleNamespace(**json.loads(sys.argv[1])), "uvloop")
