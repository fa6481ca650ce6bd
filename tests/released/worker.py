"""A process of the shop app. It reads an order from each line of stdin, and answers on stdout.

It runs on the release and on this tree alike. For more orders, write a module that subclasses
`Worker` and calls `main` with that class.
"""

import json
import sys
from itertools import count

import anyio

import runtime
from runtime import SessionRuntimeError, TextEvent, open_runtime
from tests.released import shop

_PATIENCE = 60


class Worker:
    """Each public method is an order. Arguments and results are JSON."""

    @staticmethod
    def open_runtime(model, url):
        return open_runtime(shop.agent(model), storage=url)

    def __init__(self, rt, model, tasks):
        self.rt = rt
        self.scope = rt.scope("acme", "u1")
        self._model = model
        self._tasks = tasks
        self._turns = {}
        self._outcomes = []
        self._answered = anyio.Condition()
        self._stop, self._stopped = anyio.Event(), anyio.Event()

    async def send(self, name, text, options=None):
        reply = await self.scope.session(name).send(text, **(options or {}))
        return [reply.turn, reply.text]

    async def start(self, name, text):
        self._turns[text] = await self.scope.session(name).start(text)
        return self._turns[text].number

    async def wait_until_held(self, text):
        async for event in self._turns[text]:
            if isinstance(event, TextEvent) and event.text == "One":
                return
        raise AssertionError(f"The turn ended as {self._turns[text].status}.")

    async def release(self, text):
        self._model.gates[text].set()

    async def result(self, text):
        return (await self._turns[text].result()).text

    async def cancel(self, name, number):
        turn = await self.scope.session(name).turn(number)
        await turn.cancel()
        return turn.status

    async def delete(self, name):
        return await self.scope.session(name).delete()

    async def erase(self):
        return await self.rt.erase_user("acme", "u1")

    async def history(self, name):
        history = await self.scope.session(name).history()
        return [[each.turn, each.status, each.text] for each in history]

    async def last_prompt(self):
        return [[each.text, each.opaque] for each in self._model.prompts[-1].messages]

    async def usage(self):
        usage = await self.rt.usage("acme")
        return [usage.input_tokens, usage.output_tokens, usage.cached_tokens]

    async def keep_talking(self, name, label):
        """Take one turn after another, each with a tool round, until `stop_talking`."""
        self._tasks.start_soon(self._talk, name, label)

    async def _talk(self, name, label):
        for number in count():
            if self._stop.is_set():
                break
            question = f"Order {label} {number}"
            try:
                outcome = await self.send(name, question)
            except SessionRuntimeError as error:
                outcome = [None, repr(error)]
            async with self._answered:
                self._outcomes.append([question, *outcome])
                self._answered.notify_all()
        self._stopped.set()

    async def wait_for_more_turns(self, more):
        wanted = len(self._outcomes) + more
        async with self._answered:
            while len(self._outcomes) < wanted:
                await self._answered.wait()

    async def stop_talking(self):
        """Give each question with its turn's number and reply, or with None and its error."""
        self._stop.set()
        await self._stopped.wait()
        return self._outcomes


def _tell(**answer):
    print(json.dumps(answer), flush=True)


async def _serve(worker_class, url):
    model = shop.Model()
    async with (
        worker_class.open_runtime(model, url) as rt,
        anyio.create_task_group() as tasks,
    ):
        worker = worker_class(rt, model, tasks)
        _tell(result=runtime.__file__)
        while line := await anyio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True):
            order, *arguments = json.loads(line)
            try:
                with anyio.fail_after(_PATIENCE):
                    _tell(result=await getattr(worker, order)(*arguments))
            except (SessionRuntimeError, TimeoutError) as error:
                _tell(error=f"{type(error).__name__}: {error}")
        tasks.cancel_scope.cancel()


def main(worker_class):
    anyio.run(_serve, worker_class, sys.argv[1])


if __name__ == "__main__":
    main(Worker)
