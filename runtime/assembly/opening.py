"""`open_runtime`: the order in which the parts start and stop."""

import logging
from contextlib import AbstractAsyncContextManager, aclosing
from functools import partial

import anyio
from anyio.from_thread import BlockingPortal

from runtime.agent.agent import Agent, AgentFactory
from runtime.assembly.handle import Runtime
from runtime.models.connections import HttpConnections
from runtime.pool.dispatcher import open_dispatcher
from runtime.pool.pool import TaskPool
from runtime.sessions.registry import SessionRegistry
from runtime.storage.base import Storage
from runtime.storage.urls import open_storage
from runtime.values.errors import InvalidInputError, StorageError
from runtime.values.hosting import Host, hosted
from runtime.values.limits import Limits

logger = logging.getLogger("runtime")


def open_runtime(
    agent: Agent | AgentFactory, *, storage: str, limits: Limits | None = None
) -> AbstractAsyncContextManager[Runtime]:
    """Open a runtime on the running event loop, for the length of an `async with`.

    `agent` is an `Agent`, or a function that is asked for one at each turn. `storage` is a URL.
    Leaving refuses new turns, gives open ones `limits.shutdown_grace` seconds, and ends the rest
    as interrupted.
    """
    if not isinstance(agent, Agent) and not callable(agent):
        raise InvalidInputError("Pass an Agent, or a function from a SessionKey to an Agent.")
    if limits is not None and not isinstance(limits, Limits):
        raise InvalidInputError(f"limits must be a Limits, not {type(limits).__name__}.")
    return hosted(partial(_serve, agent, storage, limits or Limits()))


async def _serve(
    agent: Agent | AgentFactory, url: str | Storage, limits: Limits, host: Host[Runtime]
) -> None:
    # The project's own tests pass a storage object, to share it or to make it fail.
    storage = url if isinstance(url, Storage) else await open_storage(url)
    async with (
        aclosing(storage),
        HttpConnections(max_idle=limits.max_concurrency) as connections,
    ):
        async with open_dispatcher(limits) as dispatcher, anyio.create_task_group() as tasks:
            pool = TaskPool(dispatcher)
            registry = SessionRegistry(agent, storage, limits, pool, connections, tasks)
            first_beat = await storage.beat(registry.process)
            tasks.start_soon(registry.commits.run)
            try:
                async with anyio.create_task_group() as timers, BlockingPortal() as portal:
                    timers.start_soon(registry.heartbeat.run, first_beat)

                    await host.serve(Runtime(registry, pool, portal))

                    with host.grace(limits.shutdown_grace):
                        await registry.wait_for_turns()
                        await dispatcher.drain()  # After the turns, whose tools may run tasks.
                    registry.interrupt_turns()
                    await registry.wait_for_turns()
                    await portal.stop(cancel_remaining=True)
                    timers.cancel_scope.cancel()
            finally:
                registry.close()
        try:
            await storage.retire(registry.process)
        except StorageError as error:
            logger.warning("Other processes will have to notice that this one closed: %s", error)
