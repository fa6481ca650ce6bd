"""One connection to an MCP server, which is an actor of the runtime.

    opening ──▶ open ──▶ retired ──▶ closing
       └───────────────────▲

The actor's task enters and leaves the SDK's client, and fetches lists. Calls run in their turns'
tasks, many at once. A connection that fails is *retired*: it gets no new borrowers, and closes when
the last has left. So a server that is only slow loses no call that is under way. It is never
opened again, since the pool makes another when one is needed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import anyio

from runtime.actors.supervisor import Supervisor, start_service
from runtime.agent.mcp.contract import ListedTool, LostError, UnavailableError
from runtime.agent.mcp.server import Address
from runtime.concurrency.wakeup import Wakeup
from runtime.scheduler.places import Places
from runtime.values.attachments import Attachment
from runtime.values.keys import SessionKey

# Not every server announces changes, so a list of this age is fetched again.
_MAX_LIST_AGE = 60.0
_MAX_CALLS_OF_TENANT = 128


class Connection:
    """`on_failure` is called at most once, when it retires. `on_end` is called last."""

    def __init__(
        self,
        actors: Supervisor,
        address: Address,
        max_message_bytes: int,
        on_failure: Callable[["Connection"], None],
        on_end: Callable[["Connection"], None],
    ) -> None:
        from runtime.agent.mcp.client import McpClient

        self.address = address
        self.failure: str | None = None
        self.has_timed_out = False
        self.has_opened = False
        self._on_failure = on_failure
        self._on_end = on_end
        self._client = McpClient(address, max_message_bytes, self._note_change, self._note_exit)
        self._calls = Places(2 * _MAX_CALLS_OF_TENANT, _MAX_CALLS_OF_TENANT)
        self._tools: Sequence[ListedTool] = ()
        # The changes that were announced, and how many of them `_tools` is known to include.
        self._changes = self._listed_changes = 0
        self._listed_at = math.inf
        self._must_list = True
        self._progress = Wakeup()
        self._scope = anyio.CancelScope()
        self._ref = start_service(actors, f"mcp {address.label}", self._serve, self._end)

    async def tools(self) -> Sequence[ListedTool]:
        """Return the list, with every change that has been announced so far."""
        await self._wait_until(lambda: self.has_opened)
        changes = self._changes
        if self._listed_changes < changes or anyio.current_time() > self._listed_at + _MAX_LIST_AGE:
            self._list_again()
        await self._wait_until(lambda: self._listed_changes >= changes)
        return self._tools

    async def call(
        self, key: SessionKey, name: str, arguments: dict[str, Any]
    ) -> list[str | Attachment]:
        await self._wait_until(lambda: self.has_opened)
        deadline = anyio.current_effective_deadline()
        place = self._calls.request(key.tenant, key.user)
        try:
            await place.granted.wait()
            if self.failure is not None:  # It failed during the wait, so nothing was sent.
                raise UnavailableError(self.failure)
            return await self._client.call(name, arguments)
        except (UnavailableError, LostError) as error:
            self._fail(str(error))
            raise
        finally:
            self._calls.release(place)
            if -math.inf < deadline <= anyio.current_time():
                self._list_again()  # That shows whether one tool is slow or the server hangs.

    def close_at(self, deadline: float) -> None:
        self._scope.deadline = deadline

    @property
    def is_closing(self) -> bool:
        return self._scope.cancel_called

    def close(self) -> None:
        self._scope.cancel()

    async def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        """The actor answers or fails within `connect_timeout`, so this needs no limit."""
        while self.failure is None and not is_ready():
            await self._progress.wait()
        if self.failure is not None:
            raise UnavailableError(self.failure)

    async def _serve(self) -> None:
        try:
            with self._scope:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._limit_opening)
                    async with self._client.connected(), anyio.create_task_group() as listening:
                        listening.start_soon(self._client.listen, self._list_again)
                        await self._keep_list()
        except Exception as error:
            # Not a crash for the supervisor, whose log would quote the SDK's error.
            self._fail(self._client.describe(error))
        await self._ref.stop()

    async def _limit_opening(self) -> None:
        """A cancel scope would tell borrowers only after a hung program had been killed."""
        await anyio.sleep(self.address.connect_timeout)
        if not self.has_opened:
            self._time_out()

    async def _keep_list(self) -> None:
        while True:
            while self.failure is not None or not self._must_list:
                await self._progress.wait()
            self._must_list, changes = False, self._changes
            try:
                with anyio.fail_after(self.address.connect_timeout):
                    self._tools = await self._client.list_tools()
            except TimeoutError:
                self._time_out()
            except Exception as error:
                self._fail(self._client.describe(error))
            else:
                self._listed_changes, self._listed_at = changes, anyio.current_time()
                self.has_opened = True
                self._progress.notify()

    def _list_again(self) -> None:
        self._must_list = True
        self._progress.notify()

    def _note_change(self) -> None:
        self._changes += 1

    def _note_exit(self) -> None:
        self._fail("Its process ended.")

    def _time_out(self) -> None:
        self.has_timed_out = True
        self._fail(f"It did not answer within {self.address.connect_timeout:g} s.")

    def _fail(self, reason: str) -> None:
        if self.failure is None:
            self.failure = reason
            self._progress.notify()
            if not self.is_closing:
                self._on_failure(self)

    def _end(self) -> None:
        self.close()
        self._fail("The connection was closed.")
        self._on_end(self)
