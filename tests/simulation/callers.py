"""What users do. Each call goes to any process that is up, as behind a load balancer."""

from contextlib import suppress
from math import inf

import trio

from runtime import (
    ConflictError,
    OverloadedError,
    SessionBusyError,
    SessionRuntimeError,
    TurnCancelledError,
)
from runtime.values.messages import TurnStatus
from tests.simulation.records import Ack, Deletion, word

# Each differs from the first in one part of its key.
SESSIONS = {
    "chat-1": ("acme", "u1", "chat-1"),
    "chat-12": ("acme", "u1", "chat-12"),
    "of-u2": ("acme", "u2", "chat-1"),
    "of-rival": ("rival", "u1", "chat-1"),
}


async def connect(world, name):
    while not (up := [each for each in world.processes if each.is_up]):  # noqa: ASYNC110
        await trio.sleep(0.5)
    tenant, user, conversation = SESSIONS[name]
    runtime = world.random.choice(up).runtime
    return runtime.scope(tenant, user).session(conversation)


class Caller:
    """Does one thing to one session, and records what it is told."""

    def __init__(self, world, name):
        self._world = world
        self._name = name
        self._began = world.tick()

    async def act(self, action):
        self._world.note(action, self._name)
        with suppress(SessionRuntimeError):
            await getattr(self, action)()

    def _word(self, letter):
        return word(self._name, f"{letter}{self._world.tick()}")

    def _ack(self, text, turn=None, status=None, reply=None):
        ack = Ack(self._name, self._began, self._world.tick(), text, turn, status, reply)
        self._world.records.acks.append(ack)
        self._world.note("ack", ack)

    async def _chat(self):
        return await connect(self._world, self._name)

    async def _hear(self, result, question, turn=None):
        try:
            reply = await result
        except TurnCancelledError:
            # Of a saved question and its turn, only the number says which was cancelled.
            if turn or question not in self._world.records.saved:
                self._ack(question, turn, TurnStatus.CANCELLED)
        else:
            # A turn that no model ran was appended, and can still grow.
            if question or reply.usage.output_tokens:
                self._ack(question, reply.turn, TurnStatus.COMPLETED, reply.text)

    async def _ask(self, question, request_id=None):
        world, chat = self._world, await self._chat()
        on_busy = world.random.choice(("queue",) * 10 + ("reject", "interrupt"))
        options = {"request_id": request_id, "on_busy": on_busy}
        patience = world.random.choice((0, 0.1, 0.5)) if world.happens("leave", 0.1) else inf
        way = world.random.choice(("send", "stream", "start"))
        with trio.move_on_after(patience):
            if way == "send":
                await self._hear(chat.send(question, **options), question)
            elif way == "stream":
                async with chat.stream(question, **options) as turn:
                    self._ack(question, turn.number)
                    async for _ in turn:
                        pass
                    await self._hear(turn.result(), question, turn.number)
            else:
                turn = await chat.start(question, **options)
                self._ack(question, turn.number)
                if world.happens("cancel", 0.15):
                    await world.dawdle(0, 0.1, 0.5)
                    await turn.cancel()
                await self._hear(turn.result(), question, turn.number)

    async def ask(self):
        question = self._word("q")
        try:
            await self._ask(question)
        except (OverloadedError, SessionBusyError):
            self._world.records.rejected.append(question)

    async def retry(self):
        """Repeat a request until it has an answer, at times from two places at once."""
        question = self._word("q")

        async def insist():
            for _ in range(3):
                try:
                    return await self._ask(question, request_id=question)
                except ConflictError:
                    return None
                except SessionRuntimeError as error:
                    self._world.note("repeat", question, type(error).__name__)
                    await self._world.dawdle(0, 0, 0.1, 1)
            return None

        async with trio.open_nursery() as tasks:
            tasks.start_soon(insist)
            if self._world.random.random() < 0.3:
                await self._world.dawdle(0, 0.1, 2)
                await insist()

    async def append(self):
        roles = self._world.random.choice((["user", "assistant"], ["user"], ["assistant"]))
        messages = [{"role": role, "content": self._word("n")} for role in roles]
        await (await self._chat()).append(messages)
        for message in messages:
            self._ack(message["content"])

    async def save_then_ask(self):
        question = self._word("q")
        self._world.records.saved.append(question)
        await (await self._chat()).append([{"role": "user", "content": question}])
        await self._ask(question)

    async def attach(self):
        """Follow the latest turn, whichever process runs it, and perhaps cancel it."""
        chat = await self._chat()
        for message in (await chat.history(limit=1))[:1]:
            turn = await chat.turn(message.turn)
            if self._world.random.random() < 0.5:
                await turn.cancel()
            await self._hear(turn.result(), None, turn.number)

    async def summarize(self):
        await (await self._chat()).summarize()

    async def delete(self):
        ended = inf
        try:
            await (await self._chat()).delete()
            ended = self._world.tick()
        finally:
            self._world.records.deletions.append(Deletion(self._name, self._began, ended))
