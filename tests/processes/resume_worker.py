"""Processes of a shop whose turns resume and wait, and which a test can kill at a chosen point.

They are forked from a server that has done the imports, so a test can afford dozens of them.
Side effects go to a journal on disk, which `kill -9` does not lose.
"""

import json
import multiprocessing
import os
import signal
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

import anyio

from runtime import (
    Agent,
    EndEvent,
    Handler,
    Limits,
    OutcomeUnknownError,
    Resume,
    Role,
    SessionRuntimeError,
    TextEvent,
    Tool,
    ToolContext,
    open_runtime,
)
from runtime.metering.meter import AddCounts
from runtime.storage.urls import open_storage
from runtime.storage.writes import Inspect
from runtime.testing import ScriptedModel
from tests.kit import call, session

PATIENCE = 45
MAX_ATTEMPTS = 2
_LIMITS = Limits(shutdown_grace=0, max_silence=2)

_forks = multiprocessing.get_context("forkserver")
_BACKENDS = ["sql.backend", "sql.sqlite", "sql.postgresql", "sql.mysql", "redis.backend"]
_LATE_IMPORTS = ["anyio._backends._asyncio", "alembic.operations", "runtime.transport.fast"]
_forks.set_forkserver_preload(
    [__name__, *_LATE_IMPORTS, *(f"runtime.storage.{each}" for each in _BACKENDS)]
)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Journal:
    def __init__(self, path):
        self._path = path
        path.touch()

    def write(self, name, entry):
        with self._path.open("a") as file:
            file.write(f"{json.dumps([name, entry])}\n")

    def of(self, name):
        """What the tools of this session have done, in all processes."""
        lines = map(json.loads, self._path.read_text().splitlines())
        return [entry for owner, entry in lines if owner == name]


class Shop:
    """The model and the tools. In this process, they stop at each point that is in `holds`."""

    def __init__(self, journal, holds, draft):
        self.reached = defaultdict(anyio.Event)
        self.released = defaultdict(anyio.Event)
        self._journal = journal
        self._holds = holds
        self._draft = draft
        tools = [
            self.cancel_order,
            Tool(self.find_order, repeatable=True),
            Tool(self.crash, repeatable=True),
            Tool(self.refund, approval=True),
        ]
        self.agent = Agent(ScriptedModel(self._script), tools=tools, max_parallel_tools=1)
        self.handler = Handler(self._body)

    async def _body(self, turn):
        async def act(name):
            await self._act(turn, name, name)
            return os.getpid()

        reserved_by = await turn.step("reserve", act, "reserve")
        await turn.step("quote", act, "quote", repeatable=True)
        try:
            await turn.step("charge", act, "charge")
        except OutcomeUnknownError:
            return f"Reserved by {reserved_by}, perhaps charged"
        return f"Reserved by {reserved_by}, charged"

    async def _reach(self, point):
        self.reached[point].set()
        if point in self._holds:
            await self.released[point].wait()

    async def _script(self, prompt):
        last = prompt.messages[-1]
        if last.role is Role.TOOL:
            return "Done"
        question = last.text.rpartition("\n")[2]  # Unanswered questions come before it.
        await self._reach(question)
        steps = {
            "Cancel": [call("cancel_order", "c1"), call("find_order", "c2")],
            "Poison": call("crash"),
            # No other process would ask for this amount.
            "Refund": call("refund", amount=os.getpid()),
            "Write": [self._draft, self.released["draft"], " and the rest"],
        }
        return steps.get(question, f"Re: {question}")

    async def _act(self, ctx, entry, point):
        self._journal.write(ctx.key.conversation, entry)
        await self._reach(point)

    async def cancel_order(self, ctx: ToolContext) -> str:
        await self._act(ctx, "cancel_order", "cancel_order")
        return "cancelled"

    async def find_order(self, ctx: ToolContext) -> str:
        await self._act(ctx, "find_order", "find_order")
        return "found"

    async def refund(self, amount: int, ctx: ToolContext) -> str:
        await self._act(ctx, amount, "refund")
        return "refunded"

    async def crash(self, ctx: ToolContext) -> str:
        await self._act(ctx, "crash", "crash")
        die()


class Deliveries:
    """The turns that this process has adopted and finished, as `on_resume` is told of them."""

    def __init__(self):
        self._turns = []
        self._changed = anyio.Condition()

    async def deliver(self, key, turn):
        reply = await turn.result()
        async with self._changed:
            self._turns.append((key.conversation, reply.turn))
            self._changed.notify_all()

    async def wait_for(self, wanted):
        async with self._changed:
            while len(self._turns) < wanted:
                await self._changed.wait()
        return self._turns


class Worker:
    """Each public method is an order."""

    def __init__(self, rt, storage, shop, deliveries):
        self._rt = rt
        self._storage = storage
        self._shop = shop
        self._deliveries = deliveries
        self._commits = []
        self._events = None

    def _turn(self, name, number=1):
        return session(self._rt, name).turn(number)

    async def start(self, name, *questions):
        for question in questions:
            await session(self._rt, name).start(question)

    async def wait_until_at(self, point):
        await self._shop.reached[point].wait()

    async def release(self, point):
        self._shop.released[point].set()

    async def wait_for_deliveries(self, wanted):
        """This makes no call to the runtime."""
        return await self._deliveries.wait_for(wanted)

    async def result(self, name, number=1):
        return (await (await self._turn(name, number)).result()).text

    async def history(self, name):
        history = await session(self._rt, name).history()
        return [(each.turn, str(each.status), each.text) for each in history]

    async def count_of(self, field):
        return getattr(self._rt.statistics().registry, field)

    async def pending(self, name):
        return [each.id for each in await (await self._turn(name)).pending()]

    async def waiting(self):
        found = self._rt.waiting_turns("acme")
        return {each.key.conversation: each.calls[0].id async for each in found}

    async def decide(self, decision, name, call_id):
        await getattr(await self._turn(name), decision)(call_id)

    async def follow(self, name):
        self._events = (await self._turn(name)).events()

    async def read_until(self, text):
        """Give the next events, until their text ends with `text`, or else to the last."""
        seen = []
        async for event in self._events:
            if not isinstance(event, TextEvent):
                seen.append(event.reply if isinstance(event, EndEvent) else type(event))
            elif seen and isinstance(seen[-1], str):
                seen[-1] += event.text
            else:
                seen.append(event.text)
            if isinstance(event, TextEvent) and seen[-1] == text:
                break
        return seen

    async def die_at_commit(self, name, moment, number):
        """Die just "before" or "after" that commit of the session, counting from 1."""
        commit, numbers = self._storage.try_commit, count(1)

        async def commit_or_die(process, writes):
            # An `Inspect` comes whenever a heartbeat was late, and counts ride in any commit.
            kinds = (type(each) for each in writes if each.key.conversation == name)
            own = [kind.__name__ for kind in kinds if kind not in (Inspect, AddCounts)]
            self._commits += own
            is_chosen = bool(own) and next(numbers) == number
            if is_chosen and moment == "before":
                die()
            outcomes = await commit(process, writes)
            if is_chosen:
                die()
            return outcomes

        self._storage.try_commit = commit_or_die

    async def commits(self):
        return self._commits


async def _no_turns(*_, **__):
    return []


async def _serve(
    pipe, url, journal, *, holds=(), draft="", resume=True, adopts=True, redis=None, handler=False
):
    shop, deliveries = Shop(journal, holds, draft), Deliveries()
    resume = resume and Resume(on_resume=deliveries.deliver, max_attempts=MAX_ATTEMPTS)
    options = {"limits": _LIMITS, "resume": resume, "redis": redis}
    async with open_storage(url) as storage:
        if not adopts:
            storage.unclaimed = _no_turns
        agent = shop.handler if handler else shop.agent
        async with open_runtime(agent, storage=storage, **options) as rt:
            worker = Worker(rt, storage, shop, deliveries)
            pipe.send((None, None))
            while order := await anyio.to_thread.run_sync(pipe.recv, abandon_on_cancel=True):
                name, *arguments = order
                try:
                    pipe.send((await getattr(worker, name)(*arguments), None))
                except SessionRuntimeError as error:
                    pipe.send((None, f"{type(error).__name__}: {error}"))


def _main(*arguments, **options):
    anyio.run(partial(_serve, *arguments, **options))


class Process:
    """Calling a method of `Worker` gives that order, and waits for its result.

    An error of the runtime is raised as a `RuntimeError` that begins with its class's name. If the
    process dies meanwhile, the error is an `EOFError` or a `ConnectionError`.
    """

    def __init__(self, url, journal, options):
        self._pipe, theirs = _forks.Pipe()
        self._process = _forks.Process(target=_main, args=(theirs, url, journal), kwargs=options)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def __getattr__(self, name):
        def order(*arguments):
            self.begin(name, *arguments)
            return self.read_answer()

        return order

    def begin(self, *order):
        self._pipe.send(order)

    def read_answer(self):
        assert self._pipe.poll(PATIENCE), "The process did not answer."
        result, error = self._pipe.recv()
        if error:
            raise RuntimeError(error)
        return result

    def wait_until_killed(self):
        self._process.join(PATIENCE)
        assert self._process.exitcode == -signal.SIGKILL

    def close(self):
        """Close its runtime in order, with no grace."""
        self._pipe.send(None)
        self._process.join(PATIENCE)
        assert self._process.exitcode == 0

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


@contextmanager
def processes_on(url, journal):
    """Give a function that starts a process, with the options of `_serve`."""
    with ExitStack() as stack:

        def start(*, wait=True, **options):
            process = Process(url, journal, options)
            stack.callback(process.kill)
            if wait:
                process.read_answer()
            return process

        yield start
