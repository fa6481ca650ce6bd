"""The part of an actor that outlives its instances, shared by its ref and its runner."""

import anyio

from runtime.actors.deadlocks import WaitNode
from runtime.actors.mailbox import Mailbox
from runtime.actors.schedules import NamedSchedule, ReminderQueue, Schedule
from runtime.actors.supervisor_state import SupervisorState
from runtime.actors.timer import NamedTimer, ReminderTimer, Timer
from runtime.errors import ClosedError


class ActorState:
    """One actor's mailbox, timers and progress toward stopping. Change it only on the loop."""

    def __init__(self, supervisor: SupervisorState, name: str, capacity: int) -> None:
        self.supervisor = supervisor
        self.name = name
        self.mailbox = Mailbox(capacity)
        self.waits = WaitNode()
        self.closed_reason = f"The actor {name!r} has stopped. Spawn another."
        # The runner works inside this scope, and `stop` gives it a deadline.
        self.work_scope = anyio.CancelScope()
        self.stopping = anyio.Event()
        self.ended = anyio.Event()
        # The value is true for a timer that the current instance set itself.
        self._timers: dict[Timer, bool] = {}

    def check_open(self) -> None:
        if self.mailbox.closed:
            raise ClosedError(self.closed_reason)

    def add_timer(
        self, schedule: Schedule | NamedSchedule | ReminderQueue, message: object
    ) -> Timer:
        set_by_instance = self.waits.is_caller()
        if not set_by_instance:
            self.check_open()
        timer: Timer
        if isinstance(schedule, ReminderQueue):
            timer = ReminderTimer(self.supervisor, self.mailbox, schedule, self._forget_timer)
        elif isinstance(schedule, NamedSchedule):
            timer = NamedTimer(self.supervisor, self.mailbox, schedule, message, self._forget_timer)
        else:
            timer = Timer(self.supervisor, self.mailbox, schedule, message, self._forget_timer)
        if self.mailbox.closed:
            # Raising here would crash an actor that is still handling its last messages.
            timer.cancel()
        else:
            self._timers[timer] = set_by_instance
            self.supervisor.start_task(timer._run, f"timer of {self.name}")
        return timer

    def cancel_instance_timers(self) -> None:
        """Cancel the timers that the instance set, since the next instance will set its own."""
        for timer, set_by_instance in list(self._timers.items()):
            if set_by_instance:
                timer.cancel()

    def stop(self, grace: float) -> None:
        """Refuse new messages, and allow at most `grace` seconds for the queued ones."""
        for timer in list(self._timers):
            timer.cancel()
        self.mailbox.close(self.closed_reason)
        self.stopping.set()
        self.work_scope.deadline = min(self.work_scope.deadline, anyio.current_time() + grace)

    def _forget_timer(self, timer: Timer) -> None:
        self._timers.pop(timer, None)
