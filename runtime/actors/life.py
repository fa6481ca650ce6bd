"""One actor from spawn to stop, through all of its instances."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import anyio

from runtime.actors.actor import Actor, ThreadActor
from runtime.actors.home import Home
from runtime.actors.mailbox import Letter, Mailbox
from runtime.actors.named import NamedTimer
from runtime.actors.ref import ActorRef
from runtime.actors.restart import Backoff, RestartPolicy
from runtime.actors.schedules import Named, Schedule
from runtime.actors.thread import ActorThread
from runtime.actors.timer import Timer
from runtime.actors.waits import Waits
from runtime.concurrency.cancellation import contain_cancellation
from runtime.errors import ClosedError, InvalidInputError

logger = logging.getLogger("runtime")

Instance = Actor[Any, Any] | ThreadActor[Any, Any]
GiveUp = Callable[[str, Exception], object]


class Life:
    def __init__(
        self,
        home: Home,
        factory: Callable[[], Instance],
        name: str,
        capacity: int,
        restart: RestartPolicy,
        on_give_up: GiveUp | None,
    ) -> None:
        self.home = home
        self.name = name
        self.mailbox = Mailbox(capacity)
        self.waits = Waits()
        self.ref: ActorRef[Any, Any] = ActorRef(self)
        self.first_start = Letter(None)
        self.ended = anyio.Event()
        self.restarting = False
        self._factory = factory
        self._backoff = Backoff(restart)
        self._on_give_up = on_give_up
        self._reason = f"The actor {name!r} has stopped. Spawn another."
        self._thread: ActorThread | None = None
        self._timers: dict[Timer, bool] = {}  # True for those that the instance set itself.
        self._work = anyio.CancelScope()
        self._stopping = anyio.Event()

    def check_open(self) -> None:
        if self.mailbox.closed:
            raise ClosedError(self._reason)

    def add_timer(self, schedule: Schedule | Named, message: object) -> Timer:
        own = self.waits.is_caller()
        if not own:
            self.check_open()
        timer = (
            NamedTimer(self.home, self.mailbox, schedule, message, self._forget)
            if isinstance(schedule, Named)
            else Timer(self.home, self.mailbox, schedule, message, self._forget)
        )
        if self.mailbox.closed:
            timer.cancel()  # An error here would crash an actor that is finishing its mail.
        else:
            self._timers[timer] = own
            self.home.start(timer._run, f"timer of {self.name}")
        return timer

    def stop(self, grace: float) -> None:
        """Refuse new messages, and allow `grace` seconds for the queued ones."""
        for timer in list(self._timers):
            timer.cancel()
        self.mailbox.close(self._reason)
        self._stopping.set()
        self._work.deadline = min(self._work.deadline, anyio.current_time() + grace)

    async def run(self) -> None:
        fatal = None
        try:
            with self._work:
                fatal = await self._keep_alive()
        finally:
            self.stop(0)
            self.mailbox.discard(self._reason)
            self.first_start.settle(error=ClosedError(self._reason))
            if self._thread is not None:
                self._thread.close()
        if fatal is not None and self._on_give_up is not None:
            await self._finish("on_give_up", self._step, _call, self._on_give_up, self.name, fatal)

    async def _keep_alive(self) -> Exception | None:
        """Run one instance after another. Give the last error, if it was one too many."""
        while True:
            born = anyio.current_time()
            try:
                await self._run_instance()
                return None
            except Exception as error:
                if not self.first_start.settled.is_set():
                    self.first_start.settle(error=error)
                    return None
                self.home.crashes += 1
                if self.mailbox.closed:
                    logger.exception("The actor %r crashed while it was stopping.", self.name)
                    return None
                delay = self._backoff.after_crash(lived=anyio.current_time() - born)
                if delay is None:
                    logger.exception("The actor %r crashed too often; giving up.", self.name)
                    self.home.given_up += 1
                    self._reason = f"The actor {self.name!r} was given up after {error!r}."
                    return error
                logger.warning(
                    "The actor %r crashed; restarting in %g s.", self.name, delay, exc_info=True
                )
            self.restarting = True
            with anyio.move_on_after(delay):
                await self._stopping.wait()
            self.restarting = False
            if self.mailbox.closed:
                return None
            self.home.restarts += 1

    async def _run_instance(self) -> None:
        actor = self._build()
        actor.ref = self.ref
        started = False
        try:
            await self._step(actor.on_start)
            started = True
            self.first_start.settle()
            with contain_cancellation():  # An actor can cancel its own asyncio task, and return.
                while await self._handle_next(actor):
                    pass
        finally:
            if started:
                await self._finish("on_stop", self._step, actor.on_stop)
            # The next instance sets its own.
            for timer in [timer for timer, own in self._timers.items() if own]:
                timer.cancel()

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
            self._thread = ActorThread(self.home, f"actor {self.name}")
        return actor

    async def _handle_next(self, actor: Instance) -> bool:
        letter = await self.mailbox.take()
        if letter is None:
            return False
        try:
            answer = await self._step(actor.receive, letter.message)
        except Exception as error:
            letter.settle(error=error)
            raise
        except BaseException:
            letter.settle(error=ClosedError(f"The actor {self.name!r} stopped before it answered."))
            raise
        self.home.handled += 1
        letter.settle(answer)
        return True

    async def _step(self, method: Callable[..., Any], *args: Any) -> Any:
        with contain_cancellation(), self.waits.step():
            if self._thread is None or inspect.iscoroutinefunction(method):
                return await method(*args)
            return await self._thread.call(method, *args)

    async def _finish(self, hook: str, run: Callable[..., Any], *args: Any) -> None:
        """Run a hook whose failure must not change what happens next."""
        with anyio.move_on_after(self.home.grace, shield=True) as limit:
            try:
                with contain_cancellation():
                    await run(*args)
            except Exception:
                logger.exception("%s of the actor %r failed.", hook, self.name)
        if limit.cancelled_caught:
            logger.warning("%s of the actor %r ran out of time.", hook, self.name)

    def _forget(self, timer: Timer) -> None:
        self._timers.pop(timer, None)


async def _call(function: Callable[..., object], *args: Any) -> None:
    if inspect.isawaitable(result := function(*args)):
        await result
