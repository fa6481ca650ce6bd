"""A small app that runs on the release and on this tree alike, so it uses only released names."""

import struct
from collections import defaultdict
from dataclasses import replace

import anyio

from runtime import Agent, ModelError, Recall, SlidingWindow, ToolError, Usage
from runtime.model import Endpoint
from runtime.testing import ScriptedModel, Thought, ToolCall

ERROR_KINDS = [
    *("rate_limit", "quota", "auth", "context_length", "content_filter"),
    *("bad_request", "unavailable", "timeout", "incomplete"),
]
OPAQUE = {"author": "shop", "blocks": [{"signature": "签名"}, 1, None]}
USAGE_OF_A_CALL = Usage(7, 3, 2)


class Model(ScriptedModel):
    """The question's first word says what it does. Every reply has an opaque part.

    "Order" calls a tool first. "Hold" does too, then says "One" and waits for its gate. "Stick"
    calls a tool that never returns. "Fail KIND" breaks off the first time that it is asked.
    """

    def __init__(self):
        super().__init__(self._step)
        self.gates = defaultdict(anyio.Event)
        self._failed = set()

    def _step(self, prompt):
        asked = next(each for each in reversed(prompt.messages) if each.role == "user")
        # Unanswered questions and recalled messages come on the lines before it.
        question = asked.text.rpartition("\n")[2]
        verb, _, rest = question.partition(" ")
        if verb in ("Order", "Hold") and prompt.messages[-1].role != "tool":
            calls = [ToolCall(f"c{n}", "find_order", f'{{"number": {n}}}') for n in (42, 7)]
            return [Thought("Hm"), "Looking", *calls]
        if verb == "Hold":
            return ["One", self.gates[question], " two"]
        if verb == "Stick":
            return ToolCall("c1", "never_returns", "{}")
        if verb == "Fail" and question not in self._failed:
            self._failed.add(question)
            return ["Half", ModelError("Down", kind=rest)]
        return [f"Re: {question}"]

    async def run(self, call, connections, sink):
        completion = await super().run(call, connections, sink)
        message = replace(completion.message, opaque=OPAQUE)
        return replace(completion, message=message, usage=USAGE_OF_A_CALL)


class Embeddings:
    """Puts cats and kittens at one point, and all else at another."""

    endpoint = Endpoint("shop://", "embeddings")
    rate_limit = None

    def __init__(self):
        self.texts = []

    async def embed(self, texts, connections):
        self.texts += texts
        feline = ("cat" in text or "kitten" in text for text in texts)
        return [struct.pack("<3f", *((0.6, -0.8, 0) if each else (0, 0, 1))) for each in feline]


async def find_order(number: int) -> str:
    """Find an order."""
    if number != 42:
        raise ToolError("No such order.")
    return "已发货 😀"


async def never_returns() -> str:
    """Wait for ever."""
    await anyio.sleep_forever()


def agent(model):
    return Agent(model, tools=[find_order, never_returns], memory=SlidingWindow(10_000))


def recalling_agent(model, embeddings):
    return Agent(model, memory=SlidingWindow(2), recall=Recall(embeddings=embeddings, timeout=60))


def tool_round(question):
    """The texts of a turn that begins with "Order" or "Hold", up to its last reply."""
    return [question, "Looking", "已发货 😀", "No such order."]
