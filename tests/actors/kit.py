import inspect

import anyio

from runtime.actors.actor import Actor, ThreadActor


class Doer(Actor):
    """Calls a message that is a function, raises one that is an error, and records the rest."""

    def __init__(self, log=None):
        self.log = [] if log is None else log

    async def receive(self, message):
        if isinstance(message, BaseException):
            raise message
        if callable(message):
            result = message(self)
            return await result if inspect.isawaitable(result) else result
        self.log.append(message)
        return message


class ThreadDoer(ThreadActor):
    def receive(self, message):
        return message(self)


async def hold(ref):
    """Keep the actor busy until the event is set."""
    release = anyio.Event()
    await ref.tell(lambda _: release.wait())
    await anyio.wait_all_tasks_blocked()
    return release
