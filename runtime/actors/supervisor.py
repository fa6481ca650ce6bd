"""Start actors, and stop them all at the end."""

import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Never, TypeVar

import anyio
from anyio.lowlevel import checkpoint

from runtime.actors.actor import Actor, ServiceActor, ThreadActor
from runtime.actors.actor_state import ActorState
from runtime.actors.ref import ActorRef
from runtime.actors.restart import RestartPolicy
from runtime.actors.runner import ActorRunner, GiveUpHook, Instance
from runtime.actors.schedules import check_seconds
from runtime.actors.supervisor_state import ReminderSource, ScheduleLeases, SupervisorState
from runtime.concurrency.hosting import Host, hosted
from runtime.errors import ClosedError, InvalidInputError

M = TypeVar("M")
A = TypeVar("A")

_GRACE = 5.0


@dataclass(frozen=True, slots=True)
class ActorStatistics:
    """A snapshot of a supervisor's actors, from `Supervisor.statistics`.

    A runtime's own actors, such as the summarizer, are included.
    """

    running: int
    """The actors that have not ended and are not waiting to restart."""
    restarting: int
    """The actors that are waiting to restart after a crash."""
    queued: int
    """The messages that are in mailboxes now."""
    handled: int
    """The messages for which `receive` has returned, since the supervisor opened."""
    crashes: int
    """The crashes since the supervisor opened."""
    restarts: int
    """The restarts since the supervisor opened."""
    given_up: int
    """The actors that crashed more often than their `RestartPolicy` allows."""


class Supervisor:
    """Starts actors, restarts those that crash, and stops them all when it closes.

    Use `Runtime.actors`, or `open_supervisor` for actors with no conversations. One actor's crash
    never affects another.
    """

    def __init__(self, state: SupervisorState) -> None:
        self._state = state
        # The value is a service's `on_end`, or None for an actor from `spawn`.
        self._runners: dict[ActorRunner, Callable[[], None] | None] = {}
        self._closed = False

    async def spawn(
        self,
        factory: Callable[[], Actor[M, A] | ThreadActor[M, A]],
        *,
        name: str | None = None,
        mailbox: int = 100,
        restart: RestartPolicy | None = None,
        on_give_up: GiveUpHook | None = None,
    ) -> ActorRef[M, A]:
        """Start an actor, and return its handle once its `on_start` has run.

        `factory` is the actor's class, or a function that makes an instance. Each restart calls it
        again. `name` is for logs and errors, and defaults to the factory's. `mailbox` is how many
        messages can be queued. `restart` defaults to `RestartPolicy()`. When that policy gives up,
        `on_give_up(name, error)` is called on the loop. It may be sync or async.

        If the factory or the first `on_start` fails, raise its error and do not restart. Raise
        `ClosedError` if the supervisor has closed.
        """
        self._state.check_thread()
        if not callable(factory):
            raise InvalidInputError("Pass the actor's class, or a function that makes the actor.")
        if name is None:
            maker = factory.func if isinstance(factory, partial) else factory
            name = str(getattr(maker, "__name__", "actor"))
        if not isinstance(name, str) or not name:
            raise InvalidInputError(f"name must be a string that is not empty, not {name!r}.")
        if type(mailbox) is not int or mailbox < 1:
            raise InvalidInputError(f"mailbox must be an int of 1 or more, not {mailbox!r}.")
        if restart is not None and not isinstance(restart, RestartPolicy):
            raise InvalidInputError(f"restart must be a RestartPolicy, not {restart!r}.")
        if on_give_up is not None and not callable(on_give_up):
            raise InvalidInputError("on_give_up must be a function of a name and an error.")
        await checkpoint()
        runner = self._start(factory, name, mailbox, restart or RestartPolicy(), on_give_up)
        try:
            await runner.state.waits.wait(runner.first_start.settled)
        except BaseException:
            runner.state.stop(0)  # The caller gets no ref, so nobody else could stop it.
            raise
        runner.first_start.result()
        return runner.ref

    def statistics(self) -> ActorStatistics:
        """Return the present numbers of actors and messages, and the totals so far."""
        state, runners = self._state, list(self._runners)
        restarting = sum(runner.restarting for runner in runners)
        return ActorStatistics(
            running=len(runners) - restarting,
            restarting=restarting,
            queued=sum(runner.state.mailbox.queued for runner in runners),
            handled=state.handled,
            crashes=state.crashes,
            restarts=state.restarts,
            given_up=state.given_up,
        )

    async def close(self) -> None:
        """Stop all actors at the same time, wait for them to end, and refuse new ones.

        Leaving the `async with` does this too. Cancelling it cancels the messages that are still
        being handled, but `on_stop` still runs.
        """
        self._state.check_thread()
        self._closed = True
        runners = list(self._runners)
        for runner in runners:
            runner.state.stop(self._state.grace)
        try:
            for runner in runners:
                await runner.ref.stop()
        except BaseException:
            for runner in runners:
                runner.state.stop(0)
            raise

    def _start(
        self,
        factory: Callable[[], Instance],
        name: str,
        mailbox: int,
        restart: RestartPolicy,
        on_give_up: GiveUpHook | None,
        on_end: Callable[[], None] | None = None,
    ) -> ActorRunner:
        if self._closed:
            raise ClosedError("The supervisor is closed. Spawn actors inside its `async with`.")
        runner = ActorRunner(ActorState(self._state, name, mailbox), factory, restart, on_give_up)
        self._runners[runner] = on_end
        self._state.start_task(partial(self._run, runner), f"actor {name}")
        return runner

    async def _run(self, runner: ActorRunner) -> None:
        try:
            await runner.run()
        finally:
            if on_end := self._runners.pop(runner):
                on_end()
            runner.state.ended.set()


def start_service(
    supervisor: Supervisor,
    name: str,
    serve: Callable[[], Awaitable[None]],
    on_end: Callable[[], None],
) -> ActorRef[Never, None]:
    """Run `serve` as one of the runtime's own actors, without waiting for it to start.

    It is called again after every crash, and is never given up: nobody could spawn it again.
    `on_end` is called once it has stopped for good, even if that was between two calls.
    """
    restart = RestartPolicy(max_restarts=None)
    return supervisor._start(partial(ServiceActor, serve), name, 1, restart, None, on_end).ref


def open_supervisor(
    *, grace: float = _GRACE, clock: Callable[[], float] = time.time
) -> AbstractAsyncContextManager[Supervisor]:
    """Open a `Supervisor` for the length of an `async with`. Leaving it stops every actor.

    An actor that stops has `grace` seconds for its queued messages, and as long again for
    `on_stop`. `clock` returns the Unix time for cron schedules, so a test can replace it. This
    supervisor has no storage, so named schedules need `Runtime.actors` instead.
    """
    check_seconds("grace", grace, zero=False)
    if not callable(clock):
        raise InvalidInputError("clock must be a function that gives the Unix time.")
    return hosted(partial(_serve, grace, clock, None, None))


def open_shared_supervisor(
    leases: ScheduleLeases, reminders: ReminderSource, clock: Callable[[], float]
) -> AbstractAsyncContextManager[Supervisor]:
    """Open a runtime's supervisor, which shares named schedules and reminders with its peers."""
    return hosted(partial(_serve, _GRACE, clock, leases, reminders))


async def _serve(
    grace: float,
    clock: Callable[[], float],
    leases: ScheduleLeases | None,
    reminders: ReminderSource | None,
    host: Host[Supervisor],
) -> None:
    async with anyio.create_task_group() as tasks:
        supervisor = Supervisor(SupervisorState(tasks, grace, clock, leases, reminders))
        await host.serve(supervisor)
        with host.grace(grace):
            await supervisor.close()
