"""Put OpenRouter's `reasoning_details` together, so that they can be sent back as written."""

from typing import Any

from runtime.models.reply import ByteBudget, MalformedError, keep
from runtime.validation import mend_surrogates, utf8_size

# The field that is streamed in pieces, by the type of its block. Other blocks come whole.
_STREAMED = {"reasoning.text": "text", "reasoning.summary": "summary"}


class ReasoningDetails:
    """A signature covers a block's whole text, so a server refuses the block in fragments."""

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self._blocks: list[tuple[dict[str, Any], list[str]]] = []

    def add(self, fragments: Any, *, is_whole: bool) -> str:
        """Take the list in one delta or message. Return the readable reasoning in it."""
        if type(fragments) is not list or not all(type(each) is dict for each in fragments):
            raise MalformedError
        readable = ""
        for fragment in fragments:
            name = _STREAMED.get(str(fragment.get("type")), "")
            piece = fragment.get(name) if isinstance(fragment.get(name), str) else None
            fields = {k: v for k, v in fragment.items() if k != name or piece is None}
            if is_whole or not name or not self._continues(fields):
                self._blocks.append((keep(fields, self._budget), []))
            block, pieces = self._blocks[-1]
            if news := {k: v for k, v in fields.items() if v and not block.get(k)}:
                block.update(keep(news, self._budget))
            if piece or (piece == "" and not pieces):
                self._budget.spend(utf8_size(piece))
                pieces.append(piece)
                readable += piece
        return readable

    def finish(self) -> list[dict[str, Any]]:
        return [
            block | {_STREAMED[block["type"]]: mend_surrogates("".join(pieces))}
            if pieces
            else block
            for block, pieces in self._blocks
        ]

    def _continues(self, fields: dict[str, Any]) -> bool:
        if not self._blocks:
            return False
        block, _ = self._blocks[-1]
        # Some servers give every block the index 0, and then only a signature shows its end.
        return all(block.get(name) == fields.get(name) for name in ("type", "index")) and (
            not block.get("signature") or block["signature"] == fields.get("signature")
        )
