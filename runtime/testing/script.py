"""Scripts, and the player that `ScriptedModel` and `ScriptedServer` share.

A script gives one step for each model call. A step is a list of parts, which are played in order.
"""

import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import anyio

from runtime.concurrency.wakeup import Wakeup
from runtime.errors import InvalidInputError, ModelError
from runtime.testing.faults import WireFault
from runtime.validation import mend_surrogates
from runtime.values.messages import PromptMessage, Role, ToolCall, Usage
from runtime.values.model import Completion, Prompt


@dataclass(frozen=True, slots=True)
class Thought:
    """A part of a script that is streamed as one piece of the model's reasoning.

    Attributes:
        text: The reasoning. It is not part of the reply's text.
    """

    text: str


ReplyPart = str | Thought | ToolCall
ScriptPart = ReplyPart | Exception | WireFault | anyio.Event | int | float
ScriptStep = ScriptPart | Sequence[ScriptPart]
ModelScript = str | Sequence[ScriptStep] | Callable[[Prompt], ScriptStep | Awaitable[ScriptStep]]

_WORD = re.compile(r"\s*\S+|\s+")


def _echo(prompt: Prompt) -> str:
    said = (message.text for message in reversed(prompt.messages) if message.role == Role.USER)
    return f"You said: {next(said, '')}"


def _parts_of(step: Any) -> Sequence[ScriptPart]:
    if isinstance(step, str):
        return _WORD.findall(step)
    parts = step if isinstance(step, list | tuple) else [step]
    for part in parts:
        if not isinstance(part, ScriptPart):
            raise InvalidInputError(
                f"A script cannot play {part!r}. Use a str, Thought, ToolCall, exception, "
                "anyio.Event, number of seconds or fault."
            )
    return parts


class ScriptPlayer:
    """Counts calls, and plays a script's step for each. It can be made outside an event loop."""

    def __init__(
        self, script: ModelScript | None, delay: float, chunk_delay: float, record: bool
    ) -> None:
        if not (delay >= 0 and chunk_delay >= 0):
            raise InvalidInputError("delay and chunk_delay are seconds, and cannot be negative.")
        if isinstance(script, list | tuple):
            for step in script:
                _parts_of(step)
        elif not (script is None or isinstance(script, str) or callable(script)):
            raise InvalidInputError(
                f"script must be a str, a list of steps or a function, not {type(script).__name__}."
            )
        self._script = _echo if script is None else script
        self._delay = delay
        self._chunk_delay = chunk_delay
        self._record = record
        self._calls_begun = 0
        self._wakeup = Wakeup()
        self.prompts: list[Prompt] = []

    async def wait_for_calls(self, count: int) -> None:
        """Wait until `count` calls have begun in all, including those that have ended."""
        await self._wait_until(lambda: self._calls_begun >= count)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        await anyio.lowlevel.checkpoint()
        while not condition():
            await self._wakeup.wait()

    def _notify_waiters(self) -> None:
        self._wakeup.notify()
        # A used Wakeup is tied to asyncio or to trio, and tests may share a model between the two.
        self._wakeup = Wakeup()

    async def _begin_call(self, prompt: Prompt) -> Sequence[ScriptPart]:
        """Count a call, and return the parts of its step."""
        self._calls_begun += 1
        if self._record:
            self.prompts.append(prompt)
        self._notify_waiters()
        script = self._script
        if isinstance(script, str):
            return _parts_of(script)
        if callable(script):
            step = script(prompt)
            return _parts_of(await step if inspect.isawaitable(step) else step)
        if self._calls_begun > len(script):
            raise ModelError(
                f"The script has {len(script)} step(s), and this is call {self._calls_begun}. "
                "Add a step, or script with a function.",
                kind="bad_request",
            )
        return _parts_of(script[self._calls_begun - 1])

    async def _play(
        self, parts: Sequence[ScriptPart], emit: Callable[[ReplyPart | WireFault], Awaitable[None]]
    ) -> None:
        """Play `parts` in order: wait at a number or event, raise an exception, emit the rest."""
        await anyio.sleep(self._delay)
        pause = 0.0
        for part in parts:
            if isinstance(part, ReplyPart):
                if pause:
                    await anyio.sleep(pause)
                pause = self._chunk_delay
                await emit(part)
            elif isinstance(part, Exception):
                raise part
            elif isinstance(part, anyio.Event):
                await part.wait()
            elif isinstance(part, int | float):
                await anyio.sleep(part)
            else:
                await emit(part)


@dataclass(slots=True)
class ScriptedReply:
    """Collects the parts that have been played, to make the call's `Completion` from them."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def add(self, part: ReplyPart) -> str:
        """Keep `part`. Return its text with broken surrogates mended, or "" for a tool call."""
        if isinstance(part, ToolCall):
            self.calls.append(part)
            return ""
        pieces, text = (self.text, part) if isinstance(part, str) else (self.reasoning, part.text)
        pieces.append(mend_surrogates(text))
        return pieces[-1]

    def complete(self, prompt: Prompt) -> Completion:
        text, reasoning = "".join(self.text), "".join(self.reasoning)
        return Completion(
            PromptMessage(Role.ASSISTANT, text, tuple(self.calls), reasoning=reasoning),
            "tool_calls" if self.calls else "stop",
            Usage(
                sum(len(message.text.split()) for message in prompt.messages),
                len(text.split()) + len(reasoning.split()),
            ),
        )
