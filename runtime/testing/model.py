"""A model that plays a script, with no socket."""

import base64
import json

import anyio
from pydantic import TypeAdapter

from runtime.errors import InvalidInputError
from runtime.testing.faults import WireFault
from runtime.testing.script import ModelScript, ReplyPart, ScriptedReply, ScriptPlayer
from runtime.values.limits import RateLimit
from runtime.values.model import (
    Completion,
    Connections,
    EmptyReplyError,
    Endpoint,
    LlmCall,
    Prompt,
    Sink,
)

_PROMPT = TypeAdapter(Prompt)


class ScriptedModel(ScriptPlayer):
    """A model for tests, which plays a script and records what it was asked.

    Give it to an `Agent` in place of a real model. It opens no socket, so it works on a virtual
    clock. It reports usage as a count of words.

    Args:
        script: What to answer. With None, each call gets "You said: " and the last user message.
            With a str, each call gets that text. With a list, each call gets the next step. A
            function, sync or async, is given the `Prompt` and returns the step. A step is a str,
            which is streamed word by word, or one part, or a list of parts. A part is a str, a
            `Thought`, a `ToolCall`, an exception to raise, an `anyio.Event` to wait for, or a
            number of seconds to sleep.
        delay: The seconds before each step begins.
        chunk_delay: The seconds between the pieces of a reply.
        name: The model's name. Models with the same name share a rate limit.
        max_retries: How many times the runtime retries a call after a retryable `ModelError`.
        rate_limit: The limit that the runtime applies to calls of this model.
        max_tokens: The tokens that budgets set aside for a reply. The reply is not cut.
        record: Whether to fill `prompts` and `calls`. Turn it off for a load run.

    Attributes:
        prompts: The `Prompt` of each call, in the order in which the calls began.
        calls: The `LlmCall` of each call, in the same order.
        running: The number of calls in flight.
        peak: The most calls that have been in flight at once.

    Raises:
        InvalidInputError: The script has something that cannot be played, or a delay is negative.
    """

    def __init__(
        self,
        script: ModelScript | None = None,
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
        """Return `prompt` as JSON, which `run` reads back. The runtime calls this."""
        fields = _PROMPT.dump_python(prompt, exclude_defaults=True, warnings=False)
        if prompt.attachments:
            files = prompt.attachments.items()
            fields["attachments"] = {id: base64.b64encode(data).decode() for id, data in files}
        # `default` converts the mappings that are not dicts, which json would refuse.
        return json.dumps(fields, ensure_ascii=False, default=dict)

    async def run(self, call: LlmCall, connections: Connections, sink: Sink) -> Completion:
        """Play the next step into `sink`, and return the whole reply. The runtime calls this.

        Raises:
            ModelError: A list of steps has run out, or the reply has no text and no tool call.
            InvalidInputError: The step has a fault, which only a `ScriptedServer` can play.
        """
        fields = json.loads(call.text)
        files = {id: base64.b64decode(text) for id, text in fields.get("attachments", {}).items()}
        prompt = _PROMPT.validate_python({**fields, "attachments": files})
        reply = ScriptedReply()

        async def emit(part: ReplyPart | WireFault) -> None:
            if not isinstance(part, ReplyPart):
                raise InvalidInputError(f"{part!r} needs a wire. Play it on a ScriptedServer.")
            if piece := reply.add(part):
                (sink.text if isinstance(part, str) else sink.reasoning)(piece)
            await anyio.lowlevel.checkpoint()

        if self._record:
            self.calls.append(call)
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            await self._play(await self._begin_call(prompt), emit)
        finally:
            self.running -= 1
        completion = reply.complete(prompt)
        if not completion.message.text.strip() and not completion.message.tool_calls:
            raise EmptyReplyError.of(completion, "The scripted reply is empty.")
        return completion
