"""A model that plays a script, with no socket."""

import json

import anyio
from pydantic import TypeAdapter

from runtime.errors import InvalidInputError, ModelError
from runtime.testing.faults import Fault
from runtime.testing.script import Draft, Output, Player, Script
from runtime.values.limits import RateLimit
from runtime.values.model import Completion, Connections, Endpoint, LlmCall, Prompt, Sink

_PROMPT = TypeAdapter(Prompt)


class ScriptedModel(Player):
    """Plays `script`, and records what it was asked. docs/testing.md describes scripts.

    `running` counts the calls in flight, and `peak` the most there have been.
    """

    def __init__(
        self,
        script: Script | None = None,
        *,
        delay: float = 0,
        chunk_delay: float = 0,
        name: str = "scripted",
        max_retries: int = 0,
        rate_limit: RateLimit | None = None,
        max_tokens: int | None = None,
        record: bool = True,
    ) -> None:
        super().__init__(script, delay, chunk_delay, record)
        self.endpoint = Endpoint("scripted://", name)
        self.max_retries = max_retries
        self.rate_limit = rate_limit
        self.max_tokens = max_tokens
        self.calls: list[LlmCall] = []
        self.running = 0
        self.peak = 0

    def render(self, prompt: Prompt) -> str:
        # `default` takes the mappings that are not dicts.
        fields = _PROMPT.dump_python(prompt, exclude_defaults=True, warnings=False)
        return json.dumps(fields, ensure_ascii=False, default=dict)

    async def run(self, call: LlmCall, connections: Connections, sink: Sink) -> Completion:
        prompt = _PROMPT.validate_python(json.loads(call.text))
        draft = Draft()

        async def emit(part: Output | Fault) -> None:
            if not isinstance(part, Output):
                raise InvalidInputError(f"{part!r} needs a wire. Play it on a ScriptedServer.")
            if piece := draft.add(part):
                (sink.text if isinstance(part, str) else sink.reasoning)(piece)
            await anyio.lowlevel.checkpoint()

        if self._record:
            self.calls.append(call)
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            await self._play(await self._begin(prompt), emit)
        finally:
            self.running -= 1
        completion = draft.complete(prompt)
        if not completion.message.text.strip() and not completion.message.tool_calls:
            raise ModelError("The scripted reply is empty.", kind="incomplete")
        return completion
