"""The handle of an actor."""

from collections.abc import Callable
from datetime import tzinfo
from functools import partial
from typing import Generic, TypeVar, cast

from anyio.lowlevel import checkpoint

from runtime.actors.actor_state import ActorState
from runtime.actors.mailbox import Envelope
from runtime.actors.schedules import Cron, Interval, Once, ReminderQueue, with_name
from runtime.actors.timer import Timer
from runtime.errors import ConflictError, OverloadedError
from runtime.values.keys import check_part

M = TypeVar("M")
A = TypeVar("A")
T = TypeVar("T")


class ActorRef(Generic[M, A]):
    """The handle through which an actor is reached. It stays valid across restarts.

    `Supervisor.spawn` returns it, and an actor has its own as `self.ref`. Any thread may call the
    methods that are not async. The async ones raise `WrongThreadError` off the loop's thread.
    Sending to an actor that has stopped, or setting a timer on it, raises `ClosedError`.
    """

    def __init__(self, state: ActorState) -> None:
        self._state = state

    def __repr__(self) -> str:
        return f"<ActorRef {self.name!r}>"

    @property
    def name(self) -> str:
        """The name that appears in logs and errors. It need not be unique."""
        return self._state.name

    @property
    def running(self) -> bool:
        """False once the actor has been told to stop or was given up. True during a restart."""
        return not self._state.mailbox.closed

    async def tell(self, message: M) -> None:
        """Queue a message, and return without waiting for it to be handled.

        If the mailbox is full, wait for room in order of arrival. Cancelling that wait withdraws
        the message. If the wait would deadlock, raise `OverloadedError` instead.
        """
        state = self._state
        state.supervisor.check_thread()
        await checkpoint()
        state.check_open()
        if not state.mailbox.full or state.waits.would_deadlock():
            return self._post(message)
        envelope = Envelope(message)
        state.mailbox.post(envelope)
        try:
            await state.waits.wait(envelope.admitted)
        except BaseException:
            state.mailbox.withdraw(envelope)
            raise
        if envelope.refused:
            envelope.result()
        return None

    def tell_nowait(self, message: M) -> None:
        """Queue a message, or raise `OverloadedError` if the mailbox is full."""
        self._on_loop(partial(self._post, message))

    async def ask(self, message: M) -> A:
        """Send a message, and return what `receive` returns for it, or raise what it raises.

        If the mailbox is full, wait for room. Cancelling withdraws the message, unless the actor
        has begun to handle it. Raise `ConflictError` if the wait would deadlock, as when an actor
        asks itself, and `ClosedError` if the actor stops before it answers.
        """
        state = self._state
        state.supervisor.check_thread()
        await checkpoint()
        state.check_open()
        if state.waits.would_deadlock():
            raise ConflictError(
                f"The actor {self.name!r} could never answer: it is asking itself, or is waiting "
                "for the actor that asks. Use `tell`, or call the method directly."
            )
        envelope = Envelope(message)
        state.mailbox.post(envelope)
        try:
            await state.waits.wait(envelope.settled)
        finally:
            state.mailbox.withdraw(envelope)
        return cast(A, envelope.result())

    def after(self, seconds: float, message: M) -> Timer:
        """Deliver `message` once, after `seconds` on the loop's monotonic clock."""
        return self._on_loop(partial(self._state.add_timer, Once(seconds), message))

    def every(
        self, seconds: float, message: M, *, name: str | None = None, durable: bool = False
    ) -> Timer:
        """Deliver `message` every `seconds`, beginning one interval from now.

        The interval does not drift. Ticks that fall due while the last one is still queued or
        being handled are skipped.

        With a `name`, all processes that share the runtime's storage and use that name share the
        ticks: each goes to at most one of them. They fall on multiples of `seconds` in Unix time.
        With `durable=True` too, a tick whose process dies runs again, and one tick makes up for
        those that were missed while no process ran. A name raises `InvalidInputError` under a
        supervisor that has no storage.
        """
        schedule = with_name(Interval(seconds), name, durable)
        return self._on_loop(partial(self._state.add_timer, schedule, message))

    def cron(
        self,
        expression: str,
        message: M,
        *,
        timezone: str | tzinfo = "UTC",
        name: str | None = None,
        durable: bool = False,
    ) -> Timer:
        """Deliver `message` whenever the clock in `timezone` matches a five-field cron expression.

        An example is `"30 9 * * MON-FRI"`. `timezone` is an IANA name or a `tzinfo`. `name` and
        `durable` are as for `every`. A bad expression or zone raises `InvalidInputError`.
        """
        schedule = with_name(Cron(expression, timezone), name, durable)
        return self._on_loop(partial(self._state.add_timer, schedule, message))

    def take_reminders(self, queue: str = "default") -> Timer:
        """Deliver each `Reminder` that `Session.remind` has put in `queue`, when it is due.

        All actors that take a queue share it, in any process, and each gets one reminder at a
        time. A reminder fires again if its process dies, or later if `receive` raises. Under a
        supervisor that has no storage, this raises `InvalidInputError`.
        """
        reminders = ReminderQueue(check_part("queue", queue))
        return self._on_loop(partial(self._state.add_timer, reminders, None))

    async def stop(self) -> None:
        """Stop the actor, and wait until it has ended.

        New messages are refused and timers end. Queued messages get the supervisor's `grace`, and
        then `on_stop` runs. Called inside the actor, or by an actor that it is waiting for, this
        returns at once and the actor stops afterwards.
        """
        state = self._state
        state.supervisor.check_thread()
        if self.running:
            state.stop(state.supervisor.grace)
        if not state.waits.would_deadlock():
            await state.waits.wait(state.ended)

    def _post(self, message: M) -> None:
        mailbox = self._state.mailbox
        self._state.check_open()
        if mailbox.full:
            raise OverloadedError(
                f"The mailbox of the actor {self.name!r} is full at {mailbox.capacity}. "
                "Try again later, or spawn it with a larger `mailbox`."
            )
        mailbox.post(Envelope(message))

    def _on_loop(self, function: Callable[[], T]) -> T:
        if self._state.ended.is_set():  # Raise now, because the loop may have ended too.
            self._state.check_open()
        return self._state.supervisor.call_on_loop(function)
