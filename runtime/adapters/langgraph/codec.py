"""A graph's values as JSON that a turn can keep.

Every checkpoint holds the whole conversation, so a message in one is stored as a reference. Those
that the graph was given are built anew by each attempt, and any other is kept once for the turn.
"""

import json
import math
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from copy import deepcopy
from hashlib import blake2b
from typing import Any

from langchain_core.messages import BaseMessage, messages_from_dict
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Command, Send

from runtime import InvalidInputError, PromptTurn, TurnContext

_MESSAGE = "langgraph_message"
# The one key of a dict that stands for something else.
_MARKS = _ALL_GIVEN, _GIVEN, _OWN, _DICT = "__all_given__", "__given__", "__message__", "__dict__"


class Codec:
    """`given` has the messages that the graph starts with. The last is the question."""

    def __init__(
        self, turn: TurnContext, serde: SerializerProtocol, given: Sequence[BaseMessage]
    ) -> None:
        self.given = list(given)
        self.given_by_id = {each.id: each for each in given}
        self._turn = turn
        self._serde = serde
        self._messages = kept_messages(turn)
        self._unkept: dict[str, Any] = {}

    def dump(self, value: Any, what: str) -> Any:
        """Return the value as JSON. Store that with `keep`, which adds the messages it names."""
        return self.dump_whole(self._with_references(value), what)

    def dump_whole(self, value: Any, what: str) -> Any:
        """Return JSON that refers to nothing, so that another turn can load it."""
        if _is_json(value):
            return {"json": deepcopy(value)}  # A node may change it in place.
        try:
            kind, data = self._serde.dumps_typed(value)
        except TypeError as error:
            raise InvalidInputError(
                f"{what} cannot be stored: {error}. Pass such an object as the turn's context."
            ) from error
        return {kind: b64encode(data).decode()}

    def keep(self, name: str, value: Any) -> None:
        if self._unkept:
            self._turn.keep(_MESSAGE, self._unkept)
            self._unkept = {}
        self._turn.keep(name, value)

    def load(self, stored: Any) -> Any:
        return self._without_references(self.load_whole(stored))

    def load_whole(self, stored: Any) -> Any:
        return _load(self._serde, stored)

    def reference(self, message: BaseMessage) -> list[Any]:
        # The id stays apart, since a reducer adds it to a message that may be stored already.
        fields = {k: v for k, v in message if k == "content" or v not in (None, [], {})}
        fields.pop("id", None)
        stored = self.dump_whole(fields, "A message")
        digest = blake2b(json.dumps(stored).encode(), digest_size=9).hexdigest()
        if digest not in self._messages:
            self._messages[digest] = self._unkept[digest] = stored
        return [digest, message.id]

    def _with_references(self, value: Any) -> Any:
        if isinstance(value, BaseMessage):
            is_given = self.given_by_id.get(value.id) == value
            return {_GIVEN: value.id} if is_given else {_OWN: self.reference(value)}
        if any(_stands_for(value, mark) for mark in _MARKS):  # It only looks like one.
            return {_DICT: [[key, self._with_references(item)] for key, item in value.items()]}
        count = len(self.given)
        if type(value) is list and _are_messages(value[:count]) and value[:count] == self.given:
            return [{_ALL_GIVEN: None}, *map(self._with_references, value[count:])]
        return _map(self._with_references, value)

    def _without_references(self, value: Any) -> Any:
        if _stands_for(value, _DICT):
            return {key: self._without_references(item) for key, item in value[_DICT]}
        if _stands_for(value, _OWN):
            return load_message(self._serde, self._messages, value[_OWN])
        if _stands_for(value, _GIVEN):
            return self.given_by_id[value[_GIVEN]].model_copy(deep=True)
        if type(value) is not list:
            return _map(self._without_references, value)
        items: list[Any] = []
        for item in value:
            if _stands_for(item, _ALL_GIVEN):
                items += [each.model_copy(deep=True) for each in self.given]
            # The window may have moved since the list was stored.
            elif not _stands_for(item, _GIVEN) or item[_GIVEN] in self.given_by_id:
                items.append(self._without_references(item))
        return items


def kept_messages(turn: TurnContext | PromptTurn) -> dict[str, Any]:
    return {digest: each for batch in turn.kept(_MESSAGE) for digest, each in batch.items()}


def load_message(
    serde: SerializerProtocol, messages: Mapping[str, Any], reference: Sequence[Any]
) -> BaseMessage:
    digest, message_id = reference
    fields = _load(serde, messages[digest])
    return messages_from_dict([{"type": fields["type"], "data": {**fields, "id": message_id}}])[0]


def _load(serde: SerializerProtocol, stored: Mapping[str, Any]) -> Any:
    [(kind, data)] = stored.items()
    return deepcopy(data) if kind == "json" else serde.loads_typed((kind, b64decode(data)))


def _map(function: Any, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(function, value))
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    if isinstance(value, Send):
        return Send(value.node, function(value.arg), timeout=value.timeout)
    if isinstance(value, Command):
        update, goto = function(value.update), function(value.goto)
        return Command(graph=value.graph, update=update, resume=value.resume, goto=goto)
    return value


def _are_messages(items: list[Any]) -> bool:
    return all(isinstance(item, BaseMessage) for item in items)


def _stands_for(value: Any, key: str) -> bool:
    return type(value) is dict and len(value) == 1 and key in value


def _is_json(value: Any) -> bool:
    """Whether JSON gives back the very same types."""
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (str, int, bool)
