"""`open_runtime`: the order in which the parts start and stop."""

import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

import anyio
from anyio.from_thread import BlockingPortal

from runtime.actors.supervisor import open_shared_supervisor
from runtime.agent.agent import Agent, AgentFactory, Handler
from runtime.agent.caller import ModelCallResources
from runtime.agent.mcp.toolbox import McpTools
from runtime.assembly.handle import Runtime
from runtime.assembly.sharing import make_sidecar, open_call_limits, open_relay
from runtime.concurrency.hosting import Host, hosted
from runtime.errors import InvalidInputError
from runtime.jobs.adopter import Adopter
from runtime.jobs.indexer import Indexer
from runtime.jobs.leases import open_leases
from runtime.jobs.reminders import DueReminders
from runtime.jobs.retention import Retention
from runtime.jobs.summarizer import Summarizer
from runtime.metering.meter import Meter
from runtime.metering.observers import Observers
from runtime.metering.quotas import Metering, Quotas
from runtime.pool.dispatcher import open_dispatcher
from runtime.pool.pool import TaskPool
from runtime.recall.finder import Finder
from runtime.scheduler.plans import open_plans
from runtime.sessions.decisions import Decisions
from runtime.sessions.follower import Followers
from runtime.sessions.heartbeat import Heartbeat, retire
from runtime.sessions.parts import Parts
from runtime.sessions.reconciler import Reconciler
from runtime.sessions.registry import SessionRegistry
from runtime.sessions.request import Tune
from runtime.sessions.resume import Resume, check_resume
from runtime.sessions.retries import HeldRetries
from runtime.sessions.run import TurnRun
from runtime.sessions.services import Peers, Services
from runtime.sessions.watcher import Watcher
from runtime.storage.base import Beat, Storage
from runtime.storage.group_commit import GroupCommit
from runtime.storage.urls import open_storage
from runtime.transport import make_connections
from runtime.values.limits import Limits
from runtime.values.observing import Observer
from runtime.values.records import Claim, now
from runtime.workers.calls import check_call_workers, open_call_workers

if TYPE_CHECKING:
    from runtime.storage.redis.sidecar import RedisSidecar

_RETIRE_TIMEOUT = 10.0


def open_runtime(
    agent: Agent | Handler | AgentFactory,
    *,
    storage: str,
    redis: str | None = None,
    limits: Limits | None = None,
    retention: timedelta | None = None,
    fast: bool = True,
    resume: bool | Resume = False,
    tune: Tune | None = None,
    call_workers: int = 0,
    observers: Sequence[Observer] = (),
) -> AbstractAsyncContextManager[Runtime]:
    """Open a runtime on the running event loop, for the length of an `async with`.

    `agent` is an `Agent` or a `Handler`, or a function that is asked for one at each turn.
    `storage` is a URL.
    With `retention`, sessions that have been idle for that long are deleted. `redis` is the URL
    of a Redis through which processes share live events, wake-ups and rate limits.
    `fast=False` leaves the extra `fast` unused. With `resume`, the turns of a process that dies
    or closes are finished by another. `tune(agent, sampling)` returns the agent for a turn that
    was sent with `sampling=`, in whichever process runs it. `call_workers` is how many processes
    run the model calls. With 0, they run on the loop. `observers` are told of each turn and call.

    Leaving refuses new turns, gives open ones `limits.shutdown_grace` seconds, and ends the rest
    as interrupted. Turns that can resume are handed over instead.
    """
    if not isinstance(agent, Agent | Handler) and not callable(agent):
        raise InvalidInputError(
            "Pass an Agent or a Handler, or a function from a SessionKey to one. "
            "Another framework's agent needs its adapter, from runtime.adapters."
        )
    if limits is not None and not isinstance(limits, Limits):
        raise InvalidInputError(f"limits must be a Limits, not {type(limits).__name__}.")
    if retention is not None and not (isinstance(retention, timedelta) and retention > timedelta()):
        raise InvalidInputError("retention must be a positive timedelta.")
    if not isinstance(fast, bool):
        raise InvalidInputError("fast must be True or False.")
    if tune is not None and not callable(tune):
        raise InvalidInputError("tune must be a function from an Agent and a mapping to an Agent.")
    sidecar = make_sidecar(storage, redis)
    options = limits or Limits(), retention, fast, check_resume(resume), tune
    workers = check_call_workers(call_workers)
    return hosted(partial(_serve, agent, storage, sidecar, *options, workers, Observers(observers)))


async def _serve(
    agent: Agent | Handler | AgentFactory,
    url: str | Storage,
    sidecar: "RedisSidecar | None",
    limits: Limits,
    retention: timedelta | None,
    fast: bool,
    resume: Resume | None,
    tune: Tune | None,
    call_workers: int,
    observers: Observers,
    host: Host[Runtime],
) -> None:
    # The project's own tests pass a storage object, to share it or to make it fail.
    opening = nullcontext(url) if isinstance(url, Storage) else open_storage(url)
    async with (
        opening as storage,
        open_plans(limits) as limits,
        make_connections(limits.max_concurrency, fast) as connections,
        open_call_workers(call_workers, connections, limits, fast) as workers,
        # Before the pool, so that the calls which its closing cancels are still counted.
        _open_commits(storage, limits, observers) as (commits, first_beat, peers, metering),
        open_dispatcher(limits, metering) as dispatcher,
        open_call_limits(sidecar, limits, dispatcher.slots) as call_limits,
        open_leases(storage, commits.process) as leases,
        BlockingPortal() as portal,
        open_shared_supervisor(
            leases, DueReminders(storage, commits, leases), lambda: now() / 1e6
        ) as actors,
    ):
        resources = ModelCallResources(
            dispatcher, workers, limits.max_concurrency, call_limits, metering
        )
        mcp = McpTools(actors, limits)
        services = Services(agent, storage, commits, resources, limits, resume, peers, mcp, tune)
        runs: dict[Claim, TurnRun] = {}
        async with (
            open_relay(sidecar, services, runs) as relay,
            anyio.create_task_group() as tasks,
        ):
            summarizer = Summarizer(actors, services, leases)
            indexer = Indexer(actors, services, leases)
            if retention is not None:
                await actors.spawn(partial(Retention, services, retention), name="retention")
            finder = Finder(services.reads, commits, indexer, tasks, limits.max_indexed_passages)
            registry = SessionRegistry(services, finder, runs, tasks)
            reconciler = Reconciler(services, registry, relay)
            tasks.start_soon(reconciler.run)
            heartbeat = Heartbeat(services, reconciler, tasks)
            tasks.start_soon(heartbeat.run, first_beat)
            watcher = Watcher(services, tasks)

            retries = HeldRetries(services, registry, tasks)
            decisions = Decisions(services, registry)
            parts = Parts(
                services,
                registry,
                retries,
                decisions,
                finder,
                summarizer,
                indexer,
                Followers(services, relay),
                watcher,
            )
            try:
                await heartbeat.release_dead(first_beat.dead)
                # Built last, since an adopted turn's tools and `on_resume` may need the handle.
                adopter = Adopter(actors, parts, tasks)
                await host.serve(Runtime(parts, TaskPool(dispatcher), actors, portal))

                registry.begin_closing()
                watcher.stop()
                # Each part may need those after it: a tool can ask an actor, and an actor can run
                # a task.
                with host.grace(limits.shutdown_grace):
                    await registry.drain()
                    await adopter.drain()
                    await summarizer.drain()
                    await indexer.drain()
                    await actors.close()
                    await dispatcher.drain()
                registry.interrupt_turns()
                await registry.drain()
                await actors.close()
                await portal.stop(cancel_remaining=True)
            finally:
                watcher.stop()
                finder.close()
                registry.close()
            tasks.cancel_scope.cancel()


@asynccontextmanager
async def _open_commits(
    storage: Storage, limits: Limits, observers: Observers
) -> AsyncIterator[tuple[GroupCommit, Beat, Peers, Metering]]:
    """Join the database as a new process. Give its commits, and what is built on them."""
    commits = GroupCommit(storage, secrets.randbits(63))
    meter = Meter(storage, commits, lambda: peers.know_format_2)
    metering = Metering(Quotas(storage, commits.process, meter, limits), meter, observers)
    try:
        first_beat = await storage.beat(commits.process, limits.max_silence)
        peers = Peers(first_beat)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(commits.run)
            tasks.start_soon(meter.run)
            try:
                yield commits, first_beat, peers, metering
            finally:
                meter.stop()
                commits.close()
    finally:
        # Also when Ctrl-C has torn the tasks down, so that the next start need not wait.
        with anyio.move_on_after(_RETIRE_TIMEOUT, shield=True):
            await meter.store_the_rest()
        with anyio.move_on_after(_RETIRE_TIMEOUT, shield=True):
            await retire(storage, commits.process)
