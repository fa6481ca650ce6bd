"""The CPU of a turn with recall by words, as its session or its scope grows, on SQLite."""

import random
import tempfile
import time
from itertools import accumulate
from statistics import median

import anyio

from runtime import Agent, Recall, open_runtime
from runtime.testing import ScriptedModel

TURNS = 15
WORDS = [f"w{n}" for n in range(5000)]
# Zipf's law without its twenty commonest words, which a question would drop as stop words.
FREQUENCIES = list(accumulate(1 / rank for rank in range(20, len(WORDS) + 20)))
rng = random.Random(0)


def sentence():
    return " ".join(rng.choices(WORDS, cum_weights=FREQUENCIES, k=15))


def exchanges(count):
    return [{"role": role, "content": sentence()} for role in ("user", "assistant") * count]


async def compare(title, agent, small, large, before=None):
    """Alternate between the two sessions, so that a drift in the machine's speed affects both."""
    costs = {small: [], large: []}
    for number in range(TURNS + 1):
        for chat, measured in costs.items():
            if before:
                await before(chat, number)
            began = time.process_time()
            await chat.send(sentence(), agent=agent)
            measured.append(1000 * (time.process_time() - began))
    low, high = (median(measured[1:]) for measured in costs.values())
    print(f"{title}: {low:.1f} ms, {high:.1f} ms, {high / low:.1f} times", flush=True)


async def main(url):
    model = ScriptedModel("ok", record=False)
    own, wide = (Agent(model, recall=Recall(reach=r, timeout=600)) for r in ("session", "scope"))
    async with open_runtime(own, storage=url) as rt, open_runtime(own, storage=url) as other:
        chats = [rt.scope("acme", "long").session(name) for name in ("small", "large")]
        for chat, batches in zip(chats, (1, 100), strict=True):
            for _ in range(batches):
                await chat.append(exchanges(500))
        await compare("1,000 and 100,000 messages", own, *chats)

        users = {}
        for count in (50, 2000):
            me = rt.scope("acme", str(count))
            users[me.session("chat")] = str(count)
            async with anyio.create_task_group() as tasks:
                for number in range(count):
                    tasks.start_soon(me.session(str(number)).append, exchanges(2))
        await compare("50 and 2,000 sessions", wide, *users)

        def deleting(runtime, first):
            return lambda chat, n: (
                runtime.scope("acme", users[chat]).session(str(first + n)).delete()
            )

        await compare("Just after a deletion", wide, *users, deleting(rt, 0))
        await compare("Just after another runtime's", wide, *users, deleting(other, TURNS + 1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(main, f"sqlite:///{folder}/chats.db")
