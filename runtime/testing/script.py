"""What a scripted model says, and when."""

import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import anyio

from runtime.errors import InvalidInputError, ModelError
from runtime.testing.changes import Changes
from runtime.testing.faults import Fault
from runtime.validation import mend_surrogates
from runtime.values.messages import PromptMessage, Role, ToolCall, Usage
from runtime.values.model import Completion, Prompt


@dataclass(frozen=True, slots=True)
class Thought:
    """A piece of reasoning."""

    text: str


Output = str | Thought | ToolCall
Part = Output | Exception | Fault | anyio.Event | int | float
Step = Part | Sequence[Part]
Script = str | Sequence[Step] | Callable[[Prompt], Step | Awaitable[Step]]

_WORD = re.compile(r"\s*\S+|\s+")


def _echo(prompt: Prompt) -> str:
    said = (message.text for message in reversed(prompt.messages) if message.role == Role.USER)
    return f"You said: {next(said, '')}"


def _parts(step: Any) -> Sequence[Part]:
    if isinstance(step, str):
        return _WORD.findall(step)
    parts = step if isinstance(step, list | tuple) else [step]
    for part in parts:
        if not isinstance(part, Part):
            raise InvalidInputError(
                f"A script cannot play {part!r}. Use a str, Thought, ToolCall, exception, "
                "anyio.Event, number of seconds or fault."
            )
    return parts


class Player:
    """Counts calls, and plays a script's step for each."""

    def __init__(
        self, script: Script | None, delay: float, chunk_delay: float, record: bool
    ) -> None:
        if not (delay >= 0 and chunk_delay >= 0):
            raise InvalidInputError("delay and chunk_delay are seconds, and cannot be negative.")
        if isinstance(script, list | tuple):
            for step in script:
                _parts(step)
        elif not (script is None or isinstance(script, str) or callable(script)):
            raise InvalidInputError(
                f"script must be a str, a list of steps or a function, not {type(script).__name__}."
            )
        self._script = _echo if script is None else script
        self._delay = delay
        self._chunk_delay = chunk_delay
        self._record = record
        self._begun = 0
        self._changes = Changes()
        self.prompts: list[Prompt] = []

    async def wait_for_calls(self, count: int) -> None:
        """Wait until `count` calls have begun, counted from the first."""
        await self._changes.wait_until(lambda: self._begun >= count)

    async def _begin(self, prompt: Prompt) -> Sequence[Part]:
        """Count a call and return its parts."""
        self._begun += 1
        if self._record:
            self.prompts.append(prompt)
        self._changes.announce()
        script = self._script
        if isinstance(script, str):
            return _parts(script)
        if callable(script):
            step = script(prompt)
            return _parts(await step if inspect.isawaitable(step) else step)
        if self._begun > len(script):
            raise ModelError(
                f"The script has {len(script)} step(s), and this is call {self._begun}. "
                "Add a step, or script with a function.",
                kind="bad_request",
            )
        return _parts(script[self._begun - 1])

    async def _play(
        self, parts: Sequence[Part], emit: Callable[[Output | Fault], Awaitable[None]]
    ) -> None:
        """Do the waits and raise the exceptions among `parts`, and emit the rest."""
        await anyio.sleep(self._delay)
        pause = 0.0
        for part in parts:
            if isinstance(part, Output):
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
class Draft:
    """A reply so far."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def add(self, part: Output) -> str:
        """Keep `part`, and return its text as it was kept."""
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
