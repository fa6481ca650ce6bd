"""Models that a worker can import."""

import os
import time
from dataclasses import dataclass

import anyio

from runtime.model import Completion, Endpoint, PromptMessage, Role, Usage


class AwkwardError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@dataclass(frozen=True)
class Obedient:
    """Does what the last message says, and otherwise answers with its process id."""

    extra: object = None
    max_retries: int = 0
    endpoint = Endpoint("local://", "obedient")
    rate_limit = max_tokens = None

    def render(self, prompt):
        return prompt.messages[-1].text

    async def run(self, call, connections, sink):
        text, reasoning = str(os.getpid()), ""
        match call.text:
            case "block":
                sink.text("blocking")
                await anyio.sleep(0.05)
                time.sleep(600)  # noqa: ASYNC251
            case "wait":
                sink.text("waiting")
                await anyio.sleep_forever()
            case "bug":
                raise KeyError("a bug")
            case "awkward":
                raise AwkwardError(1, 2)
            case "flood":
                while True:
                    sink.text("x" * 1000)
            case "burst":
                text = "0123456789" * 10_000
                for digit in text:
                    sink.text(digit)
            case "mix":
                for piece in "ab", "CD", "ef":
                    for letter in piece:
                        (sink.reasoning if piece.isupper() else sink.text)(letter)
                text, reasoning = "abef", "CD"
            case _:
                text = call.text if call.text.startswith("echo") else text
                sink.text(text)
        return Completion(PromptMessage(Role.ASSISTANT, text, reasoning=reasoning), "stop", Usage())
