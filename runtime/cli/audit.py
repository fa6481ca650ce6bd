"""The demo's check: what a model is sent, against what one user really said and heard."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

from runtime.values.model import Completion, Connections, LlmCall, Model, Sink

Line = tuple[str, str]
"""A role and its text."""


class Witness:
    """One session's transcript, kept outside the runtime, and each way the runtime strayed."""

    def __init__(self) -> None:
        self.transcript: list[Line] = []
        self.prompts = 0
        self.crossed: list[str] = []
        self.lost: list[str] = []

    def compare(self, where: str, lines: Iterable[Line], *, before: Iterable[Line] = ()) -> None:
        """Note how `lines` differ from `before` followed by the transcript."""
        found = [(str(role), text.strip()) for role, text in lines]
        due = [(role, text.strip()) for role, text in (*before, *self.transcript)]
        extra, missing = Counter(found) - Counter(due), Counter(due) - Counter(found)
        self.crossed += [f"{where} has {text!r}" for _, text in extra]
        self.lost += [f"{where} lacks {text!r}" for _, text in missing]
        if found != due and not extra and not missing:
            self.lost.append(f"{where} is out of order")


class WitnessedModel:
    """Shows a witness each request at the moment that it is sent."""

    def __init__(self, model: Model, system: str, witness: Witness) -> None:
        self.endpoint = model.endpoint
        self.rate_limit = model.rate_limit
        self.max_retries = model.max_retries
        self.max_tokens = model.max_tokens
        self.render = model.render
        self._model = model
        self._system = system
        self._witness = witness

    async def run(self, call: LlmCall, connections: Connections, sink: Sink) -> Completion:
        sent = _lines(json.loads(call.text))
        self._witness.prompts += 1
        self._witness.compare("a prompt", sent, before=[("system", self._system)])
        return await self._model.run(call, connections, sink)


def _lines(request: Any) -> list[Line]:
    """Read a request in any of the three wire formats, or that of a `ScriptedModel`."""
    messages = request.get("messages") or request["input"]
    if "system" in request:
        messages = [{"role": "system", "content": request["system"]}, *messages]
    lines: list[Line] = []
    for message in messages:
        if "role" not in message:
            continue  # Reasoning, which is no part of a transcript.
        content = message.get("content") or message.get("text", "")
        if not isinstance(content, str):
            content = "".join(part.get("text", "") for part in content)
        if lines and "phase" in message and lines[-1][0] == message["role"]:
            content = f"{lines.pop()[1]}\n\n{content}"  # The next item of the same reply.
        lines.append((message["role"], content))
    return lines
