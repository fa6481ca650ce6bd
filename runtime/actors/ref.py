"""The handle of an actor."""

from collections.abc import Callable
from datetime import tzinfo
from functools import partial
from typing import TYPE_CHECKING, Generic, TypeVar, cast

from anyio.lowlevel import checkpoint

from runtime.actors.mailbox import Letter
from runtime.actors.schedules import Cron, Interval, Once, with_name
from runtime.actors.timer import Timer
from runtime.errors import ConflictError, OverloadedError

if TYPE_CHECKING:
    from runtime.actors.life import Life

M = TypeVar("M")
A = TypeVar("A")
T = TypeVar("T")


class ActorRef(Generic[M, A]):
    """Reaches an actor across its restarts. Any thread may call the methods that are not async."""

    def __init__(self, life: "Life") -> None:
        self._life = life

    def __repr__(self) -> str:
        return f"<ActorRef {self.name!r}>"

    @property
    def name(self) -> str:
        return self._life.name

    @property
    def running(self) -> bool:
        """False once the actor has been told to stop, or given up."""
        return not self._life.mailbox.closed

    async def tell(self, message: M) -> None:
        """Queue a message, waiting for room if the mailbox is full."""
        life = self._life
        life.home.check_thread()
        await checkpoint()
        life.check_open()
        if not life.mailbox.full or life.waits.would_deadlock():
            return self._post(message)
        letter = Letter(message)
        life.mailbox.post(letter)
        try:
            await life.waits.wait(letter.admitted)
        except BaseException:
            life.mailbox.withdraw(letter)
            raise
        if letter.refused:
            letter.outcome()
        return None

    def tell_nowait(self, message: M) -> None:
        """Queue a message, or raise `OverloadedError` if the mailbox is full."""
        self._on_loop(partial(self._post, message))

    async def ask(self, message: M) -> A:
        """Give what `receive` returns for the message, or raise what it raises.

        Cancelling takes the message back, unless the actor has begun on it.
        """
        life = self._life
        life.home.check_thread()
        await checkpoint()
        life.check_open()
        if life.waits.would_deadlock():
            raise ConflictError(
                f"The actor {self.name!r} could never answer: it is asking itself, or is waiting "
                "for the actor that asks. Use `tell`, or call the method directly."
            )
        letter = Letter(message)
        life.mailbox.post(letter)
        try:
            await life.waits.wait(letter.settled)
        finally:
            life.mailbox.withdraw(letter)
        return cast(A, letter.outcome())

    def after(self, seconds: float, message: M) -> Timer:
        """Deliver `message` once."""
        return self._on_loop(partial(self._life.add_timer, Once(seconds), message))

    def every(
        self, seconds: float, message: M, *, name: str | None = None, durable: bool = False
    ) -> Timer:
        """Deliver `message` at an interval. Beats are skipped until the last tick is handled.

        Processes that set the same `name` share its ticks, which fall on multiples of `seconds`
        in Unix time. With `durable`, one tick makes up for those that none of them handled.
        """
        schedule = with_name(Interval(seconds), name, durable)
        return self._on_loop(partial(self._life.add_timer, schedule, message))

    def cron(
        self,
        expression: str,
        message: M,
        *,
        timezone: str | tzinfo = "UTC",
        name: str | None = None,
        durable: bool = False,
    ) -> Timer:
        """Deliver `message` whenever the clock in `timezone` matches a five-field expression.

        `name` and `durable` are as for `every`.
        """
        schedule = with_name(Cron(expression, timezone), name, durable)
        return self._on_loop(partial(self._life.add_timer, schedule, message))

    async def stop(self) -> None:
        """Refuse new messages, and wait for the queued ones and for `on_stop`.

        Inside the actor it returns at once, and the actor stops afterwards.
        """
        life = self._life
        life.home.check_thread()
        if self.running:
            life.stop(life.home.grace)
        if not life.waits.would_deadlock():
            await life.waits.wait(life.ended)

    def _post(self, message: M) -> None:
        mailbox = self._life.mailbox
        self._life.check_open()
        if mailbox.full:
            raise OverloadedError(
                f"The mailbox of the actor {self.name!r} is full at {mailbox.capacity}. "
                "Try again later, or spawn it with a larger `mailbox`."
            )
        mailbox.post(Letter(message))

    def _on_loop(self, function: Callable[[], T]) -> T:
        if self._life.ended.is_set():  # The loop may be gone too.
            self._life.check_open()
        return self._life.home.on_loop(function)
