"""Run one actor: build an instance, feed it messages, and replace it when it crashes.

An actor goes through these states:

    starting -> running <-> restarting
                   |            |
                   v            v
               stopping ----> ended

- If the first start fails, `spawn` raises the error and the actor ends. Any later exception from
  the factory, `on_start` or `receive` is a crash.
- While it is restarting, there is no instance, and the mailbox goes on accepting messages. When
  the restart policy gives up, the actor ends.
- It is stopping once its mailbox is closed. Queued messages are handled until the deadline of
  `ActorState.work_scope`. A crash now ends the actor, with no restart.

At most one instance exists at a time. `on_stop` runs for each instance whose `on_start` returned,
shielded from cancellation. Every message that is not withdrawn is settled, so no sender waits for
ever. No exception from an actor's code leaves `run`, where it would cancel the other actors.
"""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import anyio

from runtime.actors.actor import Actor, ServiceActor, ThreadActor
from runtime.actors.actor_state import ActorState
from runtime.actors.mailbox import Envelope
from runtime.actors.ref import ActorRef
from runtime.actors.restart import RestartBackoff, RestartPolicy
from runtime.actors.thread import ActorThread
from runtime.concurrency.cancellation import contain_cancellation
from runtime.errors import ClosedError, InvalidInputError

logger = logging.getLogger("runtime")

Instance = Actor[Any, Any] | ThreadActor[Any, Any]
GiveUpHook = Callable[[str, Exception], object]


class ActorRunner:
    """One actor's task, from its spawn to its end."""

    def __init__(
        self,
        state: ActorState,
        factory: Callable[[], Instance],
        restart: RestartPolicy,
        on_give_up: GiveUpHook | None,
    ) -> None:
        self.state = state
        self.ref: ActorRef[Any, Any] = ActorRef(state)
        # This is settled with the outcome of the first `on_start`, for which `spawn` waits.
        self.first_start = Envelope(None)
        self.restarting = False
        self._supervisor = state.supervisor
        self._name = state.name
        self._factory = factory
        self._backoff = RestartBackoff(restart)
        self._on_give_up = on_give_up
        self._thread: ActorThread | None = None

    async def run(self) -> None:
        fatal = None
        try:
            with self.state.work_scope:
                fatal = await self._run_with_restarts()
        finally:
            self.state.stop(0)
            self.state.mailbox.discard(self.state.closed_reason)
            self.first_start.settle(error=ClosedError(self.state.closed_reason))
            if self._thread is not None:
                self._thread.close()
        if fatal is not None and self._on_give_up is not None:
            await self._run_final_hook(
                "on_give_up", self._step, _call_sync_or_async, self._on_give_up, self._name, fatal
            )

    async def _run_with_restarts(self) -> Exception | None:
        """Run one instance after another. If the policy gives up, return the last error."""
        while True:
            started_at = anyio.current_time()
            try:
                await self._run_instance()
                return None
            except Exception as error:
                if not self.first_start.settled.is_set():
                    self.first_start.settle(error=error)
                    return None
                self._supervisor.crashes += 1
                if self.state.mailbox.closed:
                    logger.exception("The actor %r crashed while it was stopping.", self._name)
                    return None
                delay = self._backoff.after_crash(lived=anyio.current_time() - started_at)
                if delay is None:
                    logger.exception("The actor %r crashed too often; giving up.", self._name)
                    self._supervisor.given_up += 1
                    self.state.closed_reason = (
                        f"The actor {self._name!r} was given up after {error!r}."
                    )
                    return error
                logger.warning(
                    "The actor %r crashed; restarting in %g s.", self._name, delay, exc_info=True
                )
            self.restarting = True
            with anyio.move_on_after(delay):
                await self.state.stopping.wait()
            self.restarting = False
            if self.state.mailbox.closed:
                return None
            self._supervisor.restarts += 1

    async def _run_instance(self) -> None:
        actor = self._build()
        actor.ref = self.ref
        started = False
        try:
            await self._step(actor.on_start)
            started = True
            self.first_start.settle()
            # An actor can cancel its own asyncio task and return. That is raised at the next await.
            with contain_cancellation():
                if isinstance(actor, ServiceActor):
                    await self._serve_until_stopped(actor)
                while await self._handle_next(actor):
                    pass
        finally:
            if started:
                await self._run_final_hook("on_stop", self._step, actor.on_stop)
            self.state.cancel_instance_timers()

    async def _serve_until_stopped(self, actor: ServiceActor) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._step, actor.serve)
            await self.state.stopping.wait()
            tasks.cancel_scope.cancel()

    def _build(self) -> Instance:
        with contain_cancellation():
            actor = self._factory()
        if not isinstance(actor, Actor | ThreadActor):
            raise InvalidInputError(
                f"The factory must return an Actor or a ThreadActor, not {type(actor).__name__}."
            )
        threaded = isinstance(actor, ThreadActor)
        for hook in ("on_start", "receive", "on_stop"):
            if inspect.iscoroutinefunction(getattr(actor, hook)) == threaded:
                raise InvalidInputError(
                    f"{type(actor).__name__}.{hook} must be `async def` in an Actor, "
                    "and plain `def` in a ThreadActor."
                )
        if threaded and self._thread is None:
            self._thread = ActorThread(self._supervisor, f"actor {self._name}")
        return actor

    async def _handle_next(self, actor: Instance) -> bool:
        """Handle one message. Return False once the mailbox is closed and empty."""
        envelope = await self.state.mailbox.take()
        if envelope is None:
            return False
        try:
            answer = await self._step(actor.receive, envelope.message)
        except Exception as error:
            envelope.settle(error=error)
            raise
        except BaseException:
            envelope.settle(
                error=ClosedError(f"The actor {self._name!r} stopped before it answered.")
            )
            raise
        self._supervisor.handled += 1
        envelope.settle(answer)
        return True

    async def _step(self, method: Callable[..., Any], *args: Any) -> Any:
        """Call the actor's code, on its thread if it has one."""
        with contain_cancellation(), self.state.waits.step():
            if self._thread is None or inspect.iscoroutinefunction(method):
                return await method(*args)
            return await self._thread.call(method, *args)

    async def _run_final_hook(self, hook: str, run: Callable[..., Any], *args: Any) -> None:
        """Run a hook whose failure must not change what happens next."""
        with anyio.move_on_after(self._supervisor.grace, shield=True) as limit:
            try:
                with contain_cancellation():
                    await run(*args)
            except Exception:
                logger.exception("%s of the actor %r failed.", hook, self._name)
        if limit.cancelled_caught:
            logger.warning("%s of the actor %r ran out of time.", hook, self._name)


async def _call_sync_or_async(function: Callable[..., object], *args: Any) -> None:
    if inspect.isawaitable(result := function(*args)):
        await result
