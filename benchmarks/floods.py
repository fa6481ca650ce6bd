"""What the noisy tenant of `neighbours.py` does to each resource, through the public API alone.

A flood is a number of clients, each of which repeats one request as fast as it is answered.
"""

import random
import struct
import time
from contextlib import AsyncExitStack

import anyio

from runtime import Agent, Limits, Recall, RollingSummary, Tool, open_runtime
from runtime.model import Endpoint
from runtime.testing import ToolCall

# The defaults, except that closing does not wait for the flood's turns.
LIMITS = Limits(shutdown_grace=0)
MIB = 2**20
WORDS = [f"word{n}" for n in range(5000)]


def sentence(seed):
    return " ".join(random.Random(seed).choices(WORDS, k=12))


def dialogue(size, seed=0):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": sentence(seed * size + n)} for n in range(size)]


def script(prompt):
    """The model's side of the floods that need more than a plain answer."""
    match prompt.messages[-1].text:
        case "Look it up.":
            return ToolCall("call", "look_up", '{"seconds": 0}')
        case "Look up many.":
            return [ToolCall(f"call{n}", "look_up", '{"seconds": 3}') for n in range(8)]
        case "Talk on.":
            return [" word", 0.05] * 2000
    return "Done."


def look_up(seconds: float) -> str:
    """Ask a backend that blocks its thread."""
    time.sleep(seconds)
    return "found"


class Embedder:
    """Takes 20 ms for a batch, as a server nearby would."""

    endpoint, rate_limit = Endpoint("scripted://", "embedder"), None
    vectors = tuple(
        struct.pack("<384f", *(random.Random(n + 384 * row).gauss() for n in range(384)))
        for row in range(16)
    )

    async def embed(self, texts, connections):
        await anyio.sleep(0.02)
        return [self.vectors[hash(text) % 16] for text in texts]


class Flood:
    clients = 60
    # What the quiet tenant asks.
    question = "What did I say of word7?"
    # Whether the noisy tenant's model has to follow `script`.
    is_scripted = False

    def __init__(self, rt, url, exits: AsyncExitStack):
        self.rt, self.url, self.exits = rt, url, exits

    @staticmethod
    def agent(model):
        """Both tenants have this agent, so that the quiet one's turns need the resource too."""
        return Agent(model)

    def scope(self, client=0):
        return self.rt.scope("noisy", f"user{client % 10}")

    async def prepare(self, agent):
        """Store what the requests need. This is not timed."""

    async def request(self, client, number):
        raise NotImplementedError


class Slots(Flood):
    clients = 1000

    async def request(self, client, number):
        await self.scope(client).session(str(client)).send("Hello")


class Threads(Flood):
    clients, question, is_scripted = 64, "Look it up.", True

    @staticmethod
    def agent(model):
        return Agent(model, tools=[Tool(look_up)])

    async def request(self, client, number):
        await self.scope(client).session(str(client)).send("Look up many.")


class Commits(Flood):
    clients = 150

    async def prepare(self, agent):
        self.large, self.many = [{"role": "user", "content": "x" * MIB}], dialogue(1000)

    async def request(self, client, number):
        chat = self.scope(client).session(str(client))
        if number % 2:
            await chat.delete()  # This bounds the size of the database.
        else:
            await chat.append(self.large if client % 10 else self.many)


class Reads(Flood):
    async def prepare(self, agent):
        await self.scope().session("long").append(dialogue(5000))
        async with anyio.create_task_group() as tasks:
            for n in range(2000):
                tasks.start_soon(self.scope().session(str(n)).append, dialogue(1))

    async def request(self, client, number):
        await (self.scope().sessions() if client % 2 else self.scope().session("long").history())


class Search(Flood):
    @staticmethod
    def agent(model):
        return Agent(model, recall=Recall(reach="scope"))

    async def prepare(self, agent):
        for user in range(10):
            await self.scope(user).session("long").append(dialogue(2000, user))

    async def request(self, client, number):
        await self.scope(client).search(sentence(client + number * self.clients))


class Preview(Search):
    async def request(self, client, number):
        await self.scope(client).session("long").preview(sentence(client + number * self.clients))


class Summaries(Flood):
    clients = 300

    @staticmethod
    def agent(model):
        return Agent(model, memory=RollingSummary(model=model))

    async def prepare(self, agent):
        self.messages = dialogue(10)
        async with anyio.create_task_group() as tasks:
            for client in range(self.clients):
                tasks.start_soon(self.scope(client).session(str(client)).append, self.messages * 3)

    async def request(self, client, number):
        chat = self.scope(client).session(str(client))
        await chat.summarize()
        await chat.append(self.messages)


class Embeddings(Flood):
    clients = 200

    @staticmethod
    def agent(model):
        return Agent(model, recall=Recall(embeddings=Embedder()))

    async def prepare(self, agent):
        self.messages = dialogue(100)

    async def request(self, client, number):
        chat = self.scope(client).session(f"{client}-{number}")
        await chat.append(self.messages)
        await chat.wait_until_indexed()


class Readers(Flood):
    """Half of the turns run in a second runtime, so that this one follows them in storage."""

    clients, is_scripted = 1000, True

    async def prepare(self, agent):
        opening = open_runtime(agent, storage=self.url, limits=LIMITS)
        self.other = await self.exits.enter_async_context(opening)
        self.started = [anyio.Event() for _ in range(10)]

    async def request(self, client, number):
        if client < 10 and not number:
            rt = self.other if client % 2 else self.rt
            await rt.scope("noisy", f"user{client}").session("talk").start("Talk on.")
            self.started[client].set()
        await self.started[client % 10].wait()
        turn = await self.scope(client).session("talk").turn(1)
        # Each reader reconnects now and then, and reads from the start again.
        with anyio.move_on_after(1 + client / self.clients):
            async for _ in turn.events():
                pass


class Memory(Flood):
    """Each session is left idle with a megabyte of history, so they overflow the cache."""

    clients = 32

    async def prepare(self, agent):
        self.text = "word " * (MIB // 5)

    async def request(self, client, number):
        await self.scope(client).session(f"{client}-{number}").send(self.text)


FLOODS = {
    flood.__name__.lower(): flood
    for flood in (
        *(Slots, Threads, Commits, Reads, Search),
        *(Preview, Summaries, Embeddings, Readers, Memory),
    )
}
