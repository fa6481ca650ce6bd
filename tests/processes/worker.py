"""One process of a cluster. It takes orders on stdin, and tells on stdout all that it sees."""

import os
import pickle
import signal
import sys
import time
from collections import defaultdict
from itertools import count, cycle

import anyio

from runtime import Agent, SessionRuntimeError, SlidingWindow, StorageError, open_runtime
from runtime.model import Completion, Endpoint, PromptMessage, Role, Usage
from runtime.storage.urls import open_storage
from runtime.storage.writes import End
from runtime.values.messages import TurnStatus
from tests.simulation.records import Ack, Seen, owner_of, word

_PAUSE_OF_A_CALLER = 0.25
_numbers = count()


def tell(kind, value=None):
    # At once, so that kill -9 loses no record.
    sys.stdout.buffer.write(pickle.dumps((kind, value)))
    sys.stdout.buffer.flush()


def new_word(owner, label):
    return word(owner, f"{label}.{os.getpid()}.{next(_numbers)}")


class Model:
    """Answers at once, unless the question is held."""

    endpoint = Endpoint("local://", "model")
    rate_limit = max_tokens = None
    max_retries = 0

    def __init__(self):
        self.releases = defaultdict(anyio.Event)

    def render(self, prompt):
        return pickle.dumps(prompt).hex()

    async def run(self, call, connections, sink):
        prompt = pickle.loads(bytes.fromhex(call.text))
        question = prompt.messages[-1].text
        tell("prompt", Seen(call.session_id, prompt, question, whole=True))
        if ":held." in question:
            tell("holding", owner_of(question))
            await self.releases[owner_of(question)].wait()
        text = new_word(call.session_id, "a")
        sink.text(text)
        return Completion(PromptMessage(Role.ASSISTANT, text), "stop", Usage(1, 1))


class Worker:
    """Each public method is an order."""

    def __init__(self, runtime, model):
        self._runtime = runtime
        self._model = model
        self._scope = runtime.scope("acme", "u1")
        self._loading = True

    async def ask(self, name, label="q"):
        """Ask once, or again with the same request id while storage fails. Return the error."""
        question, began = new_word(name, label), time.monotonic()
        while True:
            try:
                turn = await self._scope.session(name).start(question, request_id=question)
                tell("ack", Ack(name, began, time.monotonic(), question, turn.number))
                reply = await turn.result()
            except StorageError as error:
                tell("refused", str(error))
                await anyio.sleep(_PAUSE_OF_A_CALLER)
            except SessionRuntimeError as error:
                return type(error).__name__
            else:
                done = question, reply.turn, TurnStatus.COMPLETED, reply.text
                tell("ack", Ack(name, began, time.monotonic(), *done))
                tell("answered", name)
                return None

    async def deliver(self, name, text, quiet):
        """Hand in one message of a burst, as a webhook would."""
        chat = self._scope.session(name)
        turn = await chat.start(text, request_id=text, on_busy="merge", quiet=quiet)
        tell("accepted", text)
        reply = await turn.result()
        return reply.text, reply.turn, reply.is_repeat

    async def converse(self, name, turns):
        return [await self.ask(name) for _ in range(turns)]

    async def load(self, names):
        for name in cycle(names):
            if not self._loading:
                return
            await self.ask(name)
            await anyio.sleep(_PAUSE_OF_A_CALLER)

    async def stop_load(self):
        self._loading = False

    async def release(self, name):
        self._model.releases[name].set()

    async def release_and_freeze(self, name):
        """Stop this process inside the commit of the held turn's reply, once it has decided."""
        apply = End.apply

        def apply_and_freeze(write, ledger):
            result = apply(write, ledger)
            if write.key.conversation == name:
                End.apply = apply
                signal.raise_signal(signal.SIGSTOP)
            return result

        End.apply = apply_and_freeze
        await self.release(name)

    async def histories(self, names):
        return {name: await self._scope.session(name).history() for name in names}

    async def open_turns(self):
        return self._runtime.statistics().registry.open_turns


def tell_of_judgements(storage):
    look = storage.claims_of_silent

    async def claims_of_silent(now):
        found = await look(now)
        tell("judged")
        return found

    storage.claims_of_silent = claims_of_silent


def next_order():
    try:
        return pickle.load(sys.stdin.buffer)
    except EOFError:
        return None


async def main(url):
    async def obey(number, name, arguments):
        tell(number, await getattr(worker, name)(*arguments))

    model = Model()
    agent = Agent(model, memory=SlidingWindow(10_000))
    async with (
        open_storage(url) as storage,
        open_runtime(agent, storage=storage) as runtime,
        anyio.create_task_group() as tasks,
    ):
        tell_of_judgements(storage)
        worker = Worker(runtime, model)
        tell("ready")
        while order := await anyio.to_thread.run_sync(next_order, abandon_on_cancel=True):
            tasks.start_soon(obey, *order)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1], backend=sys.argv[2])
