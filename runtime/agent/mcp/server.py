"""An MCP server as the host declares it, and the address at which one session reaches it."""

import inspect
import math
import os
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib import import_module
from typing import Literal
from urllib.parse import parse_qsl, urlsplit

from runtime.agent.approval import Approval
from runtime.errors import InvalidInputError
from runtime.validation import check_count
from runtime.values.keys import SessionKey

Credentials = (
    Mapping[str, str] | Callable[[SessionKey], Mapping[str, str] | Awaitable[Mapping[str, str]]]
)

# Two underscores end a prefix, so no server's prefix can begin with another's.
_NAME = re.compile(r"(?=.{1,24}$)[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*")
# What the names and the values of each option look like. They are checked here, because the
# errors of an HTTP client or of the system would quote them.
_FORMS = {
    "headers": (re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII), re.compile(r"([!-~]+( +[!-~]+)*)?")),
    "env": (re.compile(r"[^=\0\ud800-\udfff]+"), re.compile(r"[^\0\ud800-\udfff]*")),
}
# How many parts of a session's key two sessions must have in common to share a connection.
_SHARED_PARTS = {"all": 0, "tenant": 1, "user": 2, "session": 4}
# A shorter value is more likely an ordinary word than a credential.
_MIN_SECRET_CHARS = 8


@dataclass(frozen=True, slots=True, repr=False)
class McpServer:
    """The tools of an MCP server. Give it to an `Agent` among its `tools`.

    It is a plain value: the runtime holds the connections, and equal servers share them. It needs
    the extra `mcp`. Options name tools as the server does, with no prefix.

    Args:
        target: The URL of a streamable HTTP server, or a list of a program and its arguments.
        name: Appears in logs, and before each tool's name, as in `name__tool`.
        headers: The HTTP headers for a URL, or a sync or async function from a `SessionKey` to
            them. Sessions with different headers never share a connection.
        env: The same for a program's environment, which inherits little more than PATH and HOME.
        cwd: A program's working directory.
        share: Who may share a connection, if their `headers` or `env` are equal too. Narrow it for
            a server that keeps state, such as a browser.
        tools: The names of the tools to offer, or a function that is given a name. By default, all.
        approval: As for a `Tool`, or a mapping from names to that. The name "*" means all others.
        repeatable: As for a `Tool`, or the names of the tools that are.
        timeout: The seconds that a call may take.
        max_result_chars: A longer result is cut.
        connect_timeout: The seconds in which the server must start and list its tools.
        idle_timeout: The seconds after which an unused connection is closed.
    """

    target: str | Sequence[str | os.PathLike[str]]
    _: KW_ONLY
    name: str | None = None
    headers: Credentials | None = field(default=None, hash=False)
    env: Credentials | None = field(default=None, hash=False)
    cwd: str | os.PathLike[str] | None = None
    share: Literal["all", "tenant", "user", "session"] = "all"
    tools: Collection[str] | Callable[[str], bool] | None = None
    approval: bool | Approval | Mapping[str, bool | Approval] = field(default=False, hash=False)
    repeatable: bool | Collection[str] = False
    timeout: float = 60.0
    max_result_chars: int = 20_000
    connect_timeout: float = 15.0
    idle_timeout: float = 300.0

    def __post_init__(self) -> None:
        _load_sdk()
        checked: dict[str, object] = {"target": _check_target(self.target)}
        is_url = isinstance(self.target, str)
        if is_url and (self.env is not None or self.cwd is not None):
            raise InvalidInputError("env and cwd are for a program. A URL takes headers.")
        if not is_url and self.headers is not None:
            raise InvalidInputError("headers are for a URL. A program takes env.")
        for option in _FORMS:
            if (given := getattr(self, option)) is not None and not callable(given):
                checked[option] = _check_credentials(option, given)
        if not isinstance(self.cwd, str | os.PathLike | None):
            raise InvalidInputError("cwd must be a path.")
        if self.name is not None and not (
            isinstance(self.name, str) and _NAME.fullmatch(self.name)
        ):
            raise InvalidInputError(
                "An MCP server's name must have up to 24 ASCII letters, digits and '-', "
                "with single '_' between them."
            )
        if self.share not in tuple(_SHARED_PARTS):
            raise InvalidInputError(f"share must be one of {', '.join(_SHARED_PARTS)}.")
        if self.tools is not None and not callable(self.tools):
            checked["tools"] = _check_names("tools", self.tools)
        if not isinstance(self.repeatable, bool):
            checked["repeatable"] = _check_names("repeatable", self.repeatable)
        checked["approval"] = _check_approval(self.approval)
        for option in ("timeout", "connect_timeout", "idle_timeout"):
            seconds = getattr(self, option)
            if not (isinstance(seconds, int | float) and 0 < seconds <= math.inf):
                raise InvalidInputError(f"{option} must be a positive number of seconds.")
        check_count("max_result_chars", self.max_result_chars or 0, 1)
        for option, value in checked.items():
            object.__setattr__(self, option, value)

    def __repr__(self) -> str:
        return f"<McpServer {self._label}>"

    @property
    def _label(self) -> str:
        """A name for logs. A URL's path and query, and a program's arguments, can hold keys."""
        if self.name is not None:
            return self.name
        if isinstance(self.target, str):
            return urlsplit(self.target).netloc.rpartition("@")[2]
        return os.path.basename(os.fspath(self.target[0]).partition(" ")[0])

    @property
    def _may_wait(self) -> bool:
        approval = self.approval
        return any(approval.values()) if isinstance(approval, Mapping) else bool(approval)

    def _offers(self, tool: str) -> bool:
        chosen = self.tools
        return chosen is None or (bool(chosen(tool)) if callable(chosen) else tool in chosen)

    def _approval_of(self, tool: str) -> bool | Approval:
        given = self.approval
        return given.get(tool, given.get("*", False)) if isinstance(given, Mapping) else given

    def _is_repeatable(self, tool: str) -> bool:
        return self.repeatable if isinstance(self.repeatable, bool) else tool in self.repeatable

    def _named_tools(self) -> set[str]:
        options = self.tools, self.approval, self.repeatable
        return {name for each in options if isinstance(each, Collection) for name in each} - {"*"}

    async def _address_for(self, key: SessionKey) -> "Address":
        target = self.target
        option = "headers" if isinstance(target, str) else "env"
        credentials = getattr(self, option) or {}
        if callable(credentials):
            made = credentials(key)
            made = await made if inspect.isawaitable(made) else made
            credentials = _check_credentials(option, made)
        return Address(
            target if isinstance(target, str) else tuple(map(str, target)),
            tuple(sorted(credentials.items())),
            None if self.cwd is None else os.fspath(self.cwd),
            (key.tenant, key.user, key.source, key.conversation)[: _SHARED_PARTS[self.share]],
            self.connect_timeout,
            self.idle_timeout,
            self._label,
        )


@dataclass(frozen=True, slots=True, repr=False)
class Address:
    """All that a connection is opened with. Those who have equal addresses share one."""

    target: str | tuple[str, ...]
    # The headers for a URL, or the environment of a program.
    credentials: tuple[tuple[str, str], ...]
    cwd: str | None
    owner: tuple[str, ...]
    connect_timeout: float
    idle_timeout: float
    label: str = field(compare=False)

    def redact(self, text: str) -> str:
        """Take the credentials out of an error's text, since servers quote those they refuse."""
        values = [value for _, value in self.credentials]
        if isinstance(self.target, str):
            url = urlsplit(self.target)
            values += [self.target, url.query, url.password or ""]
            values += [value for _, value in parse_qsl(url.query)]
        secrets = {part for value in values for part in (value, *re.split(r"[\s;]+", value))}
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _MIN_SECRET_CHARS:
                text = text.replace(secret, "[hidden]")
        return text


def _load_sdk() -> None:
    """Import the SDK now, because that would stall the event loop in the first turn."""
    try:
        import_module("runtime.agent.mcp.client")
    except ImportError as error:
        raise InvalidInputError(
            f"McpServer needs the extra `mcp`, and {error.name} is missing or too old. "
            "Install session-runtime with it: pip install '.[mcp]' in its folder."
        ) from None


def _check_target(target: object) -> str | tuple[str, ...]:
    if isinstance(target, str):
        try:
            url = urlsplit(target)
            is_whole = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            is_whole = False
        if is_whole and target.isprintable() and " " not in target:
            return target
    elif isinstance(target, list | tuple) and target and target[0]:
        words = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in target]
        if all(isinstance(word, str) and "\0" not in word for word in words):
            return tuple(words)
    raise InvalidInputError(
        "An MCP server must be an http or https URL, or a list of a program and its arguments, "
        'such as ["mcp-server-time", "--local-timezone", "UTC"].'
    )


def _check_credentials(option: str, given: object) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise InvalidInputError(
            f"{option} must be a mapping, or a function from a SessionKey to one, "
            f"not {type(given).__name__}."
        )
    names, values = _FORMS[option]
    for name, value in given.items():
        if not (isinstance(name, str) and names.fullmatch(name)):
            raise InvalidInputError(f"A name in {option} is not valid.")
        if not (isinstance(value, str) and values.fullmatch(value)):
            form = "visible ASCII, with no space at its ends" if option == "headers" else "text"
            raise InvalidInputError(f"The value of {name} in {option} must be a str of {form}.")
    return dict(given)


def _check_names(option: str, given: object) -> frozenset[str]:
    if not isinstance(given, list | tuple | set | frozenset) or not all(
        isinstance(name, str) for name in given
    ):
        raise InvalidInputError(f"{option} must be a list of the names of the server's tools.")
    return frozenset(given)


def _check_approval(given: object) -> object:
    rules = dict(given) if isinstance(given, Mapping) else {"*": given}
    if not all(isinstance(n, str) and isinstance(r, bool | Approval) for n, r in rules.items()):
        raise InvalidInputError(
            "approval must be True, False or an Approval, or a mapping from tools' names to those."
        )
    return rules if isinstance(given, Mapping) else given
