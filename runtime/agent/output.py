"""Typed output: the schema that a model is given, and the check of what it answers.

Servers ignore schemas without a word, so the schema is in the system prompt too, and every answer
is validated here. Readers get an answer only once it is valid, since shown text cannot be taken
back. An invalid answer and its correction are never stored.
"""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from runtime.agent.caller import ReplySink
from runtime.errors import ConflictError, ErrorKind, InvalidInputError, ModelError, too_long
from runtime.validation import describe, utf8_size
from runtime.values.messages import NO_USAGE, PromptMessage, Reply, Role
from runtime.values.model import Completion

# Providers want an object, so any other type is asked for as this field of one.
_FIELD = "response"
_FENCE = re.compile(r"```(?:json)?", re.IGNORECASE)

# Asks the model, with these messages after the prompt.
Ask = Callable[[Sequence[PromptMessage], ReplySink], Awaitable[Completion]]


class TypedOutput:
    def __init__(self, kind: Any) -> None:
        # Pydantic would take a dict for a schema of its own kind, and a str for a type's name.
        if isinstance(kind, dict | str | list | tuple | BaseModel):
            raise InvalidInputError(
                "output must be a type, such as a BaseModel's class, list[str] or A | B, and not "
                f"a value of type {type(kind).__name__}. The JSON Schema is made from the type."
            )
        self.kind = kind
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            schema = self._adapter.json_schema()
        except (PydanticUserError, TypeError, NameError) as error:
            raise InvalidInputError(
                "output must be a type that pydantic can validate from JSON, such as a BaseModel "
                f"or list[str]: {str(error).splitlines()[0]}"
            ) from None
        self._is_wrapped = schema.get("type") != "object"
        if self._is_wrapped:
            definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            fields = {"properties": {_FIELD: schema}, "required": [_FIELD]}
            schema = {"type": "object", **fields, **definitions}
        self.schema = schema
        self.instructions = (
            "Give your final answer as JSON that fits this JSON Schema, with nothing around it:\n"
            + json.dumps(schema, ensure_ascii=False)
        )

    def read(self, reply: Reply) -> Reply | ConflictError:
        """Give a stored reply its `output`."""
        try:
            return replace(reply, output=self._adapter.validate_json(reply.text))
        except Exception as error:  # A host's validator can raise anything.
            cause = describe(error) if isinstance(error, ValidationError) else type(error).__name__
            return ConflictError(f"The stored reply does not fit the output type: {cause}.")

    async def ask(self, ask: Ask, sink: ReplySink) -> Completion:
        """Return a reply that calls tools or is valid, once `sink` has been given it."""
        correction: Sequence[PromptMessage] = ()
        usage = NO_USAGE
        while True:
            completion = await ask(correction, _HeldSink(sink))
            message, usage = completion.message, usage + completion.usage
            try:
                if not message.tool_calls:
                    message = replace(message, text=self._valid_json(message.text))
                break
            except ValidationError as error:
                faults = describe(error)
            if correction:
                cause = " The output cap cut it off." * (completion.finish_reason == "length")
                raise ModelError(
                    f"The model's answer does not fit the output type, even after one correction: "
                    f"{faults}.{cause}",
                    kind=ErrorKind.INCOMPLETE,
                    retryable=False,
                )
            again = f"That answer is not valid: {faults}. Answer again, with the JSON alone."
            said = PromptMessage(Role.ASSISTANT, message.text.strip() or "(no answer)")
            correction = said, PromptMessage(Role.USER, again)
        if message.reasoning:
            sink.reasoning(message.reasoning)
        if message.text:
            sink.text(message.text)
        return Completion(message, completion.finish_reason, usage)

    def check(self, value: object, text: str) -> str:
        """Return the JSON of the `value` that a handler returned, or else of its `text`."""
        try:
            return self._valid_json(text if value is None else to_json(value).decode())
        except ValueError as error:
            faults = describe(error) if isinstance(error, ValidationError) else "it has no JSON"
            raise ModelError(
                f"The handler's reply does not fit the output type: {faults}.",
                kind=ErrorKind.INCOMPLETE,
                retryable=False,
            ) from None

    def _valid_json(self, text: str) -> str:
        """Return the value's own JSON, without a code fence or the object that wrapped it."""
        text = text.strip()
        if (fence := _FENCE.match(text)) and text.endswith("```"):
            text = text[fence.end() : -3].strip()
        elif not is_json(text) and (start := text.rfind("\n\n{")) >= 0:
            text = text[start + 2 :]  # A model's commentary can come before its final answer.
        if self._is_wrapped:
            with suppress(ValueError):
                if isinstance(whole := from_json(text), dict) and whole.keys() == {_FIELD}:
                    text = to_json(whole[_FIELD]).decode()
        self._adapter.validate_json(text)
        return text


class _HeldSink:
    """Shows nothing, so a call that breaks off can be retried."""

    shown = False

    def __init__(self, sink: ReplySink) -> None:
        self.max_bytes = self._room = sink.max_bytes
        self._sink = sink

    @property
    def received(self) -> int:
        return self.max_bytes - self._room

    def call_started(self) -> None:
        self._room = self.max_bytes
        self._sink.call_started()

    def text(self, piece: str) -> None:
        self._room -= utf8_size(piece)
        if self._room < 0:
            raise too_long(self.max_bytes)

    reasoning = text


# A factory makes an agent for each turn, and building a schema takes about a millisecond. The repr
# is part of the key because `int | str` equals `str | int`, though their schemas differ.
@lru_cache(maxsize=256)
def _cached(kind: Any, name: str) -> TypedOutput:
    return TypedOutput(kind)


def typed_output(kind: Any) -> TypedOutput | None:
    if kind is None:
        return None
    with suppress(TypeError):  # `Annotated` is hashable only if its metadata is.
        return _cached(kind, repr(kind))
    return TypedOutput(kind)


def is_json(text: str) -> bool:
    with suppress(ValueError):
        from_json(text)
        return True
    return False
