"""An API key, which is a string or a function that gives the current token."""

import inspect
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import anyio

from runtime.errors import ErrorKind, ModelError

KeyFunction = Callable[[], str | Awaitable[str]]


@dataclass(frozen=True, slots=True)
class ApiKey:
    """A key, and the header that carries it after `prefix`."""

    header: str
    prefix: str
    source: str | KeyFunction = field(repr=False)

    @classmethod
    def openai(cls, given: str | KeyFunction | None) -> Self:
        source = os.environ.get("OPENAI_API_KEY", "") if given is None else given
        return cls("authorization", "Bearer ", source)

    @classmethod
    def anthropic(cls, given: str | KeyFunction | None) -> Self:
        source = os.environ.get("ANTHROPIC_API_KEY", "") if given is None else given
        return cls("x-api-key", "", source)

    def fixed_headers(self) -> dict[str, str]:
        """Return the key's header, unless the key is blank or a function."""
        key = self.source.strip() if isinstance(self.source, str) else ""
        return {self.header: self.prefix + key} if key else {}

    async def fetch(self, timeout: float) -> str:
        """Call the function, and return the header's value."""
        function = self.source
        assert callable(function)
        with anyio.move_on_after(timeout):
            try:
                token: object
                if inspect.iscoroutinefunction(function):
                    token = function()
                else:
                    # It may block while it renews the token. It may also be a lambda that returns
                    # a coroutine, which trio takes from a thread only inside something else.
                    (token,) = await anyio.to_thread.run_sync(
                        lambda: [function()], abandon_on_cancel=True
                    )
                value = await token if inspect.isawaitable(token) else token
            except Exception as error:
                # Its words stay in the cause, since they may hold a secret and ours are stored.
                raise _no_key(f"raised {type(error).__name__}", retryable=True) from error
            key = value.strip() if isinstance(value, str) else ""
            if not (key and key.isascii() and key.isprintable()):
                raise _no_key("must return a str of printable ASCII", retryable=False)
            return self.prefix + key
        raise _no_key(f"gave no key in {timeout:g} s", retryable=True)


def account_name(function: object) -> str:
    """Name the account behind a key function, alike in every process and whatever its token."""
    if isinstance(function, partial):
        given = (*function.args, *sorted(function.keywords.items()))
        return account_name(function.func) + _plain(given)
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{named.__qualname__}"


def _plain(value: object) -> str:
    # The repr of another object may hold its address, which differs between processes.
    if isinstance(value, tuple):
        return f"({','.join(map(_plain, value))})"
    return repr(value) if isinstance(value, str | int) else type(value).__name__


def _no_key(what: str, *, retryable: bool) -> ModelError:
    return ModelError(f"The api_key function {what}.", kind=ErrorKind.AUTH, retryable=retryable)
