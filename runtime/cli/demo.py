"""`demo`: several tenants talk at once under constant eviction, across a `kill -9`."""

import json
import os
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory

import anyio
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.table import Table

from runtime import (
    Agent,
    Limits,
    Runtime,
    Session,
    open_runtime,
)
from runtime.cli.audit import Witness, WitnessedModel
from runtime.cli.model_arguments import chosen_model, refuse_model_options
from runtime.cli.terminal import one_line, open_console
from runtime.testing import ScriptedModel
from runtime.values.keys import SessionKey
from runtime.values.model import Model, Prompt

_TENANTS = {
    "acme": ("Alice", "Bruno", "Carla", "David", "Elena", "Felix"),
    "globex": ("Grace", "Henry", "Irene", "James", "Karen", "Lucas"),
    "initech": ("Maria", "Nathan", "Olivia", "Peter", "Quinn", "Rachel"),
    "umbrella": ("Simon", "Tessa", "Ursula", "Victor", "Wendy", "Xavier"),
}
_SYSTEM = "You are a helpful assistant. Answer in one short sentence."
_STATEMENTS = ("My name is {name}.", "My order number is {order}.")
_QUESTION = "What is my name?"
_MAX_SESSIONS = 8
_AT_ONCE = 6  # Below the cap, since a busy session is never evicted.
_MAX_TOKENS = 32


@dataclass
class _Customer:
    key: SessionKey
    name: str
    order: int
    witness: Witness = field(default_factory=Witness)

    def session(self, rt: Runtime) -> Session:
        key = self.key
        return rt.scope(key.tenant, key.user, key.source).session(key.conversation)

    def hear(self, reply: str) -> None:
        transcript = self.witness.transcript
        if self.witness.prompts < sum(role == "user" for role, _ in transcript):
            self.witness.lost.append(f"{transcript[-1][1]!r} never reached its model")
        transcript.append(("assistant", reply))

    @property
    def last_reply(self) -> str:
        return self.witness.transcript[-1][1]


def run(args: Namespace) -> int:
    console = open_console()
    model: Model
    if args.model:
        model = chosen_model(args, max_tokens=_MAX_TOKENS)
        console.print(f"The model is {one_line(args.model)}.")
    else:
        refuse_model_options(args)
        model = ScriptedModel(_script, chunk_delay=0.02, record=False)
        console.print("The model is scripted. Give --base-url and --model to use a real one.")
    # User ids and the conversation's name repeat, so only the whole key tells sessions apart.
    customers = [
        _Customer(SessionKey(tenant, f"user-{user}", "demo", "support"), name, 100 * index + user)
        for user in range(6)
        for index, (tenant, names) in enumerate(_TENANTS.items(), 1)
        for name in [names[user]]
    ]
    console.print(
        f"{len(_TENANTS)} tenants hold {len(customers)} sessions, "
        f"with room for {_MAX_SESSIONS} in memory.\n"
    )
    with TemporaryDirectory() as folder:
        storage = f"sqlite:///{folder}/demo.db"
        anyio.run(_talk, console, model, storage, customers)
        console.print("Closed the runtime. A child process opens the same SQLite file.")
        _ask_in_a_child_and_kill_it(console, storage, customers)
        anyio.run(_recover, console, model, storage, customers)
    return _report(console, customers)


def _script(prompt: Prompt) -> str:
    """Answer from the prompt alone, as a real model must."""
    if not prompt.messages[-1].text.endswith("?"):
        return f"Noted: {prompt.messages[-1].text}"
    told = (m.text for m in prompt.messages if m.text.startswith("My name"))
    return next(told, "I do not know.").replace("My", "Your", 1)


@asynccontextmanager
async def _open(
    console: Console, model: Model, storage: str, customers: list[_Customer], turns: int
) -> AsyncIterator[tuple[Runtime, Callable[[], None]]]:
    """Give a runtime, and a function that counts a turn. Afterwards, check what it stored."""
    agents = {
        customer.key: Agent(WitnessedModel(model, _SYSTEM, customer.witness), system=_SYSTEM)
        for customer in customers
    }
    limits = Limits(max_sessions=_MAX_SESSIONS, max_concurrency=_AT_ONCE)
    progress = Progress(
        BarColumn(16), MofNCompleteColumn(), "turns  {task.description}", console=console
    )
    bar = progress.add_task("", total=turns)

    def count_turn() -> None:
        cache = rt.statistics().registry
        state = f"{cache.sessions} in memory, {cache.loads} loads, {cache.evictions} evictions"
        progress.update(bar, advance=1, description=state)

    async with open_runtime(agents.__getitem__, storage=storage, limits=limits, resume=True) as rt:
        with progress:
            yield rt, count_turn
        for customer in customers:
            history = await customer.session(rt).history()
            customer.witness.compare("the history", [(m.role, m.text) for m in history])


async def _talk(console: Console, model: Model, storage: str, customers: list[_Customer]) -> None:
    """Have everyone give their name and their order number."""
    at_once = anyio.Semaphore(_AT_ONCE)

    async def converse(customer: _Customer) -> None:
        for statement in _STATEMENTS:
            text = statement.format(name=customer.name, order=customer.order)
            customer.witness.transcript.append(("user", text))
            async with at_once:
                customer.hear((await customer.session(rt).send(text)).text)
            count_turn()

    turns = len(customers) * len(_STATEMENTS)
    async with (
        _open(console, model, storage, customers, turns) as (rt, count_turn),
        anyio.create_task_group() as tasks,
    ):
        for customer in customers:
            tasks.start_soon(converse, customer)


def _ask_in_a_child_and_kill_it(console: Console, storage: str, customers: list[_Customer]) -> None:
    keys = [(c.key.tenant, c.key.user, c.key.source, c.key.conversation) for c in customers]
    with subprocess.Popen(
        [
            sys.executable,
            "-P",
            "-m",
            "runtime.cli.demo_child",
            storage,
            _QUESTION,
            json.dumps(keys),
        ],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},  # The same library as ours.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for us, and we then kill the child.
    ) as child:
        assert child.stdout is not None
        try:
            has_accepted = bool(child.stdout.readline())
        finally:
            child.kill()
    if not has_accepted:
        raise ChildProcessError("The demo's child process ended before it had stored its turns.")
    for customer in customers:
        customer.witness.transcript.append(("user", _QUESTION))
    console.print(f"It accepted {_QUESTION!r} in every session. Its model never answers.")
    console.print(f"kill -9 {child.pid}", style="bold")
    console.print("Opened a new runtime with resume=True. Nobody asks again.")


async def _recover(
    console: Console, model: Model, storage: str, customers: list[_Customer]
) -> None:
    """Only watch, while the runtime finishes the dead process's turns by itself."""

    async def watch(customer: _Customer) -> None:
        turn = await customer.session(rt).turn(len(_STATEMENTS) + 1)
        customer.hear((await turn.result()).text)
        count_turn()

    began = time.monotonic()
    async with (
        _open(console, model, storage, customers, len(customers)) as (rt, count_turn),
        anyio.create_task_group() as tasks,
    ):
        for customer in customers:
            tasks.start_soon(watch, customer)
    adopted, seconds = rt.statistics().registry.adopted, time.monotonic() - began
    console.print(f"It adopted {adopted} turns, and finished them in {seconds:.1f} s.")


def _report(console: Console, customers: list[_Customer]) -> int:
    table = Table("Tenant", "User", "Said their name is", _QUESTION)
    for customer in customers[: 2 * len(_TENANTS)]:
        key = customer.key
        table.add_row(key.tenant, key.user, customer.name, one_line(customer.last_reply))
    console.print("", table)
    recalled = sum(c.name.lower() in c.last_reply.lower() for c in customers)
    console.print(f"{recalled} of {len(customers)} sessions recalled their name after the crash.")

    for customer in customers:
        for kind, faults in (
            ("CROSSED", customer.witness.crossed),
            ("LOST", customer.witness.lost),
        ):
            for fault in faults:
                who = f"{customer.key.tenant}/{customer.key.user}"
                console.print(f"{kind} {who}: {one_line(fault)}", style="red", soft_wrap=True)
    crossed = sum(len(c.witness.crossed) for c in customers)
    lost = sum(len(c.witness.lost) for c in customers)
    prompts = sum(c.witness.prompts for c in customers)
    verdict, style = ("FAILED", "bold red") if crossed or lost else ("OK", "bold green")
    console.print(
        f"{verdict}: {prompts} prompts sent, {crossed} crossed, {lost} lost.", style=style
    )
    return 1 if crossed or lost else 0
