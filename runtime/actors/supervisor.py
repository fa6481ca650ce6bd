"""Start actors, and stop them all at the end."""

import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import anyio
from anyio.lowlevel import checkpoint

from runtime.actors.actor import Actor, ThreadActor
from runtime.actors.home import Home
from runtime.actors.leases import Leases
from runtime.actors.life import GiveUp, Life
from runtime.actors.ref import ActorRef
from runtime.actors.restart import RestartPolicy
from runtime.actors.schedules import check_seconds
from runtime.concurrency.hosting import Host, hosted
from runtime.errors import ClosedError, InvalidInputError

M = TypeVar("M")
A = TypeVar("A")

_GRACE = 5.0


@dataclass(frozen=True, slots=True)
class ActorStatistics:
    """The first three are the present; the rest are totals since the supervisor opened."""

    running: int
    restarting: int
    queued: int
    handled: int
    crashes: int
    restarts: int
    given_up: int


class Supervisor:
    """What `open_supervisor` gives."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._lives: dict[Life, None] = {}
        self._closed = False

    async def spawn(
        self,
        factory: Callable[[], Actor[M, A] | ThreadActor[M, A]],
        *,
        name: str | None = None,
        mailbox: int = 100,
        restart: RestartPolicy | None = None,
        on_give_up: GiveUp | None = None,
    ) -> ActorRef[M, A]:
        """Start an actor, and wait for its `on_start`. If that fails, raise its error.

        Each restart calls `factory` again. `on_give_up(name, error)` may be sync or async.
        """
        self._home.check_thread()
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
        if self._closed:
            raise ClosedError("The supervisor is closed. Spawn actors inside its `async with`.")

        life = Life(self._home, factory, name, mailbox, restart or RestartPolicy(), on_give_up)
        self._lives[life] = None
        self._home.start(partial(self._run, life), f"actor {name}")
        try:
            await life.waits.wait(life.first_start.settled)
        except BaseException:
            life.stop(0)  # Nobody will hold its ref.
            raise
        life.first_start.outcome()
        return life.ref

    def statistics(self) -> ActorStatistics:
        home, lives = self._home, list(self._lives)
        restarting = sum(life.restarting for life in lives)
        return ActorStatistics(
            running=len(lives) - restarting,
            restarting=restarting,
            queued=sum(life.mailbox.queued for life in lives),
            handled=home.handled,
            crashes=home.crashes,
            restarts=home.restarts,
            given_up=home.given_up,
        )

    async def close(self) -> None:
        """Stop every actor and refuse new ones. Cancelling this cuts their grace short."""
        self._home.check_thread()
        self._closed = True
        lives = list(self._lives)
        for life in lives:
            life.stop(self._home.grace)
        try:
            for life in lives:
                await life.ref.stop()
        except BaseException:
            for life in lives:
                life.stop(0)
            raise

    async def _run(self, life: Life) -> None:
        try:
            await life.run()
        finally:
            del self._lives[life]
            life.ended.set()


def open_supervisor(
    *, grace: float = _GRACE, clock: Callable[[], float] = time.time
) -> AbstractAsyncContextManager[Supervisor]:
    """Run actors for the length of an `async with`.

    An actor that stops has `grace` seconds for its mail, and as long again for `on_stop`.
    `clock` gives cron schedules the Unix time.
    """
    check_seconds("grace", grace, zero=False)
    if not callable(clock):
        raise InvalidInputError("clock must be a function that gives the Unix time.")
    return hosted(partial(_serve, grace, clock, None))


def open_shared_supervisor(
    leases: Leases, clock: Callable[[], float]
) -> AbstractAsyncContextManager[Supervisor]:
    """Open a runtime's supervisor, which can share named schedules with other processes."""
    return hosted(partial(_serve, _GRACE, clock, leases))


async def _serve(
    grace: float, clock: Callable[[], float], leases: Leases | None, host: Host[Supervisor]
) -> None:
    async with anyio.create_task_group() as tasks:
        supervisor = Supervisor(Home(tasks, grace, clock, leases))
        await host.serve(supervisor)
        with host.grace(grace):
            await supervisor.close()
