"""Markdown as a tree of elements, which the page builds without parsing any markup.

A node is a string, or `[tag, attributes, *children]`. Raw HTML stays text. A link is live only if
it is `http` or `https`, and an image becomes such a link, so that nothing is loaded.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

Element = list[Any]

# Without reference links a block's meaning depends on no other block, so a reply can be parsed in
# parts as it grows. Nor can a short text then repeat a long URL many times.
_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["table", "strikethrough"])
    .disable("reference")
)
_LIVE = ("http://", "https://")
# The parser bounds the nesting of blocks, but not that of emphasis.
_MAX_DEPTH = 48
# A wide table with short rows has far more cells than characters. The second bound is for a request
# of many short texts.
_MAX_TOKENS = 30_000
_MAX_TOKENS_PER_CHARACTER = 4


class _TooManyTokensError(Exception):
    pass


class _BoundedTokens(list[Token]):
    """Stops the parser at the bound. A few pages of tables could make millions of tokens."""

    def __init__(self, most: int) -> None:
        self._most = most

    def append(self, token: Token) -> None:
        if len(self) >= self._most:
            raise _TooManyTokensError
        super().append(token)


def _bound_tokens(state: StateCore) -> None:
    state.tokens = _BoundedTokens(min(_MAX_TOKENS, _MAX_TOKENS_PER_CHARACTER * len(state.src)))


_PARSER.core.ruler.before("block", "bound_tokens", _bound_tokens)


def blocks_of(text: str) -> list[tuple[int, Element]]:
    """Return the outermost blocks, each with the number of its first line, from 0."""
    try:
        tokens = _PARSER.parse(text)
    except _TooManyTokensError:
        return [(0, ["p", {}, text])]
    lines = [each.map[0] for each in tokens if each.level == 0 and each.map]
    return list(zip(lines, _tree(_flattened(tokens)), strict=True))


def _flattened(tokens: Iterable[Token]) -> Iterator[Token]:
    for token in tokens:
        yield from (token.children or ()) if token.type == "inline" else [token]


def _tree(tokens: Iterable[Token]) -> list[Element]:
    # The open elements. Where one is left out, its parent stands in for it.
    path: list[Element] = [[]]
    for token in tokens:
        if token.nesting < 0:
            path.pop()
        elif token.nesting == 0:
            path[-1].append(_leaf(token))
        elif len(path) < _MAX_DEPTH and (element := _opened(token)):
            path[-1].append(element)
            path.append(element)
        else:
            path.append(path[-1])
    return path[0]


def _opened(token: Token) -> Element | None:
    if token.tag == "a":
        return _link(token.attrs["href"])
    if style := token.attrs.get("style"):  # The alignment of a table's column.
        return [token.tag, {"class": str(style).removeprefix("text-align:")}]
    start = {"start": token.attrs["start"]} if "start" in token.attrs else {}
    return None if token.hidden else [token.tag, start]


def _link(url: object) -> Element | None:
    return ["a", {"href": url}] if str(url).lower().startswith(_LIVE) else None


def _leaf(token: Token) -> str | Element:
    match token.type:
        case "softbreak" | "hardbreak":
            return "\n"  # In a chat, a line break is meant.
        case "code_inline":
            return ["code", {}, token.content]
        case "fence" | "code_block":
            return ["pre", {"language": token.info.strip().partition(" ")[0]}, token.content]
        case "hr":
            return ["hr", {}]
        case "image":
            label, link = token.content or str(token.attrs["src"]), _link(token.attrs["src"])
            return [*link, label] if link else label
    return token.content
