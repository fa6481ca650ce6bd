"""A running `serve`, as a target."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import httpx

from runtime import SessionRuntimeError
from runtime.bench.checks import Transcript
from runtime.bench.plan import Served
from runtime.bench.target import ResourceUse, TargetError

_SESSIONS = "/api/v1/sessions"
_TIMEOUT = 60  # A stream that is waiting has a comment every 15 s.
# Below uvicorn's 5 s, so that no request is sent on a connection that is being closed.
_KEEP_ALIVE = httpx.Limits(keepalive_expiry=2)
_PAGE = 200


class ServedTarget:
    shares_process = False

    def __init__(self, plan: Served, stack: AsyncExitStack) -> None:
        self._plan = plan
        self._stack = stack
        self._tls = httpx.create_ssl_context()
        # A shared client rescans its whole pool on each request, so each call borrows its own.
        self._idle: list[httpx.AsyncClient] = []

    async def ask(
        self,
        own: Transcript,
        text: str,
        on_text: Callable[[str], None],
        on_restart: Callable[[], None],
    ) -> None:
        key, turns = self._plan.keys[own.tenant], f"{_SESSIONS}/{own.name}/turns"
        async with self._request(key, "POST", turns, json={"text": text}) as response:
            number = int(json.loads(await response.aread())["number"])
        own.accepted.add(own.asked)
        event, end = "", None
        async with self._request(key, "GET", f"{turns}/{number}/events") as response:
            async for line in response.aiter_lines():
                name, _, value = line.partition(": ")
                if name == "event":
                    event = value
                elif name == "data" and event == "text":
                    on_text(json.loads(value)["text"])
                elif name == "data" and event == "restart":
                    on_restart()
                elif name == "data" and event == "end":
                    end = json.loads(value)
            if end is None or end["error"]:
                raise TargetError(str(end["error"]["code"]) if end else "stream_cut")

    async def history(self, own: Transcript) -> list[tuple[str, str]]:
        key, path = self._plan.keys[own.tenant], f"{_SESSIONS}/{own.name}/messages"
        messages: list[tuple[str, str]] = []
        query = {"limit": _PAGE}
        while True:
            async with self._request(key, "GET", path, params=query) as response:
                page = json.loads(await response.aread())
                messages[:0] = [(each["role"], each["text"] or "") for each in page["messages"]]
                if page["next_before"] is None:
                    return messages
                query["before"] = page["next_before"]

    async def delete(self, own: Transcript) -> None:
        try:
            await self._fetch(self._plan.keys[own.tenant], "DELETE", f"{_SESSIONS}/{own.name}")
        except TargetError as error:
            if error.kind != "not_found":
                raise

    async def resource_use(self) -> ResourceUse:
        return ResourceUse()  # The API does not tell.

    async def try_keys(self) -> None:
        for number, key in enumerate(self._plan.keys, 1):
            try:
                await self._fetch(key, "GET", "/v1/models")
            except TargetError as error:
                login = f"key {number}" if key else "these headers"
                raise SessionRuntimeError(
                    f"A first request with {login} failed: {error.kind}. "
                    "Check that --url is the root of a running `serve`, with no /v1, "
                    f"and that it accepts {login}."
                ) from None

    async def _fetch(self, key: str | None, method: str, path: str) -> None:
        async with self._request(key, method, path) as response:
            await response.aread()

    @asynccontextmanager
    async def _request(
        self, key: str | None, method: str, path: str, **options: Any
    ) -> AsyncIterator[httpx.Response]:
        client = self._idle.pop() if self._idle else self._new_client()
        headers = {"authorization": f"Bearer {key}"} if key else {}
        try:
            async with client.stream(method, path, headers=headers, **options) as response:
                if not response.is_success:
                    raise TargetError(_code(await response.aread(), response.status_code))
                yield response
        except httpx.TimeoutException as error:
            raise TargetError("timeout") from error
        except httpx.HTTPError as error:
            raise TargetError("connection") from error
        except (ValueError, LookupError, TypeError) as error:
            raise TargetError("malformed_response") from error
        finally:
            self._idle.append(client)

    def _new_client(self) -> httpx.AsyncClient:
        client = httpx.AsyncClient(
            base_url=self._plan.url,
            headers=self._plan.headers,
            verify=self._tls,
            timeout=_TIMEOUT,
            limits=_KEEP_ALIVE,
            trust_env=False,  # A proxy would be measured too.
        )
        self._stack.push_async_callback(client.aclose)
        return client


@asynccontextmanager
async def open_served(plan: Served) -> AsyncIterator[ServedTarget]:
    async with AsyncExitStack() as stack:
        target = ServedTarget(plan, stack)
        await target.try_keys()
        yield target


def _code(body: bytes, status: int) -> str:
    try:
        return str(json.loads(body)["error"]["code"])
    except (ValueError, LookupError, TypeError):
        return f"http_{status}"
