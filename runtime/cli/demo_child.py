"""The process that the demo kills. It accepts one question in each session, and answers none."""

import json
import math
import sys

import anyio

from runtime import Agent, Limits, open_runtime
from runtime.testing import ScriptedModel


async def _accept(storage: str, question: str, keys: str) -> None:
    # With a model that never answers, the kill finds every turn open, however late it comes.
    agent = Agent(ScriptedModel(delay=math.inf))
    limits = Limits(shutdown_grace=0)
    async with open_runtime(agent, storage=storage, limits=limits, resume=True) as rt:
        for tenant, user, source, conversation in json.loads(keys):
            await rt.scope(tenant, user, source).session(conversation).start(question)
        print("accepted", flush=True)
        # This returns only if the demo itself has died, so that no process is left behind.
        await anyio.to_thread.run_sync(sys.stdin.read)


if __name__ == "__main__":
    anyio.run(_accept, sys.argv[1], sys.argv[2], sys.argv[3])
