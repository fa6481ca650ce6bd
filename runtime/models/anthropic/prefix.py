"""A fingerprint of all that precedes a reply, to which its signed thinking is bound."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from runtime.models.wire import dump
from runtime.values.messages import PromptMessage

Block = dict[str, Any]


class Prefix:
    """Follows a request whose `messages` may still grow. Cache marks move, and do not count."""

    def __init__(self, body: Mapping[str, Any]) -> None:
        self._body = body
        self._hash = hashlib.sha256()
        self._count = 0

    def seal(self, reply: PromptMessage) -> str:
        """Return the fingerprint of `reply` as the next message."""
        messages: Sequence[Block] = self._body["messages"]
        if not self._count:
            self._add(self._body.get("tools", ()))
            self._add(self._body.get("system", ()))
        for message in messages[self._count :]:
            self._add(message["content"])
        self._count = len(messages)
        sealed = self._hash.copy()
        sealed.update(dump([reply.text, [call.name for call in reply.tool_calls]]).encode())
        return sealed.hexdigest()[:32]

    def _add(self, blocks: Iterable[Block]) -> None:
        bare = [{k: v for k, v in block.items() if k != "cache_control"} for block in blocks]
        self._hash.update(dump(bare).encode())
