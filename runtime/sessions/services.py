"""What turns and background jobs are given to work with."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import anyio

from runtime.agent.agent import AgentFactory, AnyAgent, resolve_agent
from runtime.agent.caller import ModelCaller, ModelCallResources
from runtime.agent.mcp.toolbox import McpTools
from runtime.errors import ClosedError, ConflictError, InvalidInputError
from runtime.sessions.request import Tune, TurnRequest
from runtime.sessions.resume import Resume
from runtime.sessions.store import check_thread
from runtime.storage.base import Beat, Storage, Write
from runtime.storage.fair_reads import ReadLane, TenantReader
from runtime.storage.group_commit import GroupCommit, Receipt
from runtime.values.charges import Payer, Purpose
from runtime.values.keys import SessionKey
from runtime.values.limits import Limits, Priority
from runtime.values.records import SessionRecord, now

T = TypeVar("T")


class Peers:
    """What the latest heartbeat showed of the processes that share the database."""

    def __init__(self, first_beat: Beat) -> None:
        self.know_format_2 = False
        self.update(first_beat)

    def update(self, beat: Beat) -> None:
        # Until this holds, nothing may be stored that format 1 cannot read.
        self.know_format_2 = beat.oldest_version >= 2

    def check_format_2(self, refusal: str) -> None:
        if not self.know_format_2:
            raise ConflictError(
                f"{refusal} while a process of an earlier release uses this database, since it "
                "would misread the result. Upgrade that process."
            )

    def check_may_store_attachments(self) -> None:
        if not self.know_format_2:
            raise ConflictError(
                "Attachments cannot be stored while a process of an earlier release uses this "
                "database, since it could neither read nor erase them. Upgrade that process."
            )


# Checking more messages than this would hold up the event loop, so a thread does it.
_MAX_PARSED_ON_LOOP = 2000
_FORKS_AT_ONCE = 4
_Parsed = TypeVar("_Parsed")


class Services:
    """Storage, agents and model calls. It knows nothing of those who use it."""

    def __init__(
        self,
        agent: AnyAgent | AgentFactory,
        storage: Storage,
        commits: GroupCommit,
        resources: ModelCallResources,
        limits: Limits,
        resume: Resume | None,
        peers: Peers,
        mcp: McpTools,
        tune: Tune | None = None,
    ) -> None:
        self.tune = tune
        self.resume = resume
        self.peers = peers
        self.mcp = mcp
        self.agent = agent
        self.commits = commits
        self.process = commits.process
        self.resources = resources
        self.pool = resources.pool
        self.observers = resources.observers
        self.limits = limits
        self.reads = ReadLane(storage, limits)
        self.turn_reads = ReadLane(storage, limits, storage.turn_read_slots)
        # A fork holds its whole copy in memory, so few are made at once.
        self.forks = ReadLane(storage, limits, _FORKS_AT_ONCE)
        # The threads that check long lists of messages. More would only compete with the loop.
        self._parsers = anyio.CapacityLimiter(2)
        self._storage = storage
        self._thread = threading.get_ident()

    async def parse(self, messages: object, work: Callable[[], _Parsed]) -> _Parsed:
        """Do the `work` of checking `messages`: at once, or on a thread if they are many."""
        if not isinstance(messages, list | tuple) or len(messages) <= _MAX_PARSED_ON_LOOP:
            return work()
        self.check_thread()
        return await anyio.to_thread.run_sync(work, limiter=self._parsers)

    def check_thread(self) -> None:
        check_thread(self._thread)

    @property
    def storage(self) -> Storage:
        """For the runtime's own reads. A tenant's go through `reader`, and writes `submit`."""
        self._check_open()
        return self._storage

    def reader(self, owner: SessionKey | tuple[str, ...]) -> TenantReader:
        """For reads on a tenant's behalf, which wait their fair turn."""
        self._check_open()
        return self.reads.of(owner)

    def _check_open(self) -> None:
        self.check_thread()
        if self.commits.is_closed:
            raise ClosedError

    def submit(self, write: Write[T]) -> Receipt[T]:
        self.check_thread()
        return self.commits.submit(write)

    async def submit_all(self, writes: Iterable[Write[T]]) -> list[T]:
        return [await receipt.wait() for receipt in [self.submit(write) for write in writes]]

    async def agent_for(self, key: SessionKey) -> AnyAgent:
        return await resolve_agent(self.agent, key)

    async def agent_of_turn(self, key: SessionKey, request: TurnRequest) -> AnyAgent:
        agent = request.agent or await self.agent_for(key)
        if request.sampling is None:
            return agent
        if self.tune is None:
            raise InvalidInputError("A turn with `sampling` needs a runtime that has `tune=`.")
        tuned: object = self.tune(agent, request.sampling)
        if not isinstance(tuned, AnyAgent):
            raise InvalidInputError(f"tune must return an Agent, not {type(tuned).__name__}.")
        return tuned

    def caller_for(
        self, key: SessionKey, session: SessionRecord | None, priority: Priority, purpose: Purpose
    ) -> ModelCaller:
        session_id, since = (session.id, session.updated_at) if session else (0, now())
        read = partial(self._read_blob, key, session_id)
        name = f"{session_id:016x}"
        return ModelCaller(
            self.resources, Payer(key.tenant, key.user, purpose, since), name, priority, read
        )

    async def _read_blob(self, key: SessionKey, session_id: int, blob_id: str) -> bytes | None:
        return await self.turn_reads.of(key).blob(session_id, blob_id)
