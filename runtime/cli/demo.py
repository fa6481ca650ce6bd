"""`demo`: several tenants talk at once under constant eviction, across a restart."""

from argparse import Namespace
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory

import anyio
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.table import Table

from runtime import Agent, InvalidInputError, Limits, OpenAIChat, open_runtime
from runtime.cli.audit import Witness, WitnessedModel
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
_BEFORE_RESTART = ("My name is {name}.", "My order number is {order}.")
_AFTER_RESTART = ("What is my name?",)
_MAX_SESSIONS = 8
_AT_ONCE = 6  # Below the cap, since a busy session is never evicted.
_MAX_TOKENS = 32


@dataclass
class _Customer:
    key: SessionKey
    name: str
    order: int
    witness: Witness = field(default_factory=Witness)

    @property
    def last_reply(self) -> str:
        return self.witness.transcript[-1][1]


def run(args: Namespace) -> int:
    console = open_console()
    model: Model
    if args.model:
        model = OpenAIChat(args.model, base_url=args.base_url, max_tokens=_MAX_TOKENS)
        console.print(f"The model is {one_line(args.model)}.")
    elif args.base_url:
        raise InvalidInputError("--base-url needs --model. Name the model that the server runs.")
    else:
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
        anyio.run(_talk, console, model, storage, customers, _BEFORE_RESTART)
        console.print("Closed the runtime, and reopened it on the same SQLite file.")
        anyio.run(_talk, console, model, storage, customers, _AFTER_RESTART)
    return _report(console, customers)


def _script(prompt: Prompt) -> str:
    """Answer from the prompt alone, as a real model must."""
    if not prompt.messages[-1].text.endswith("?"):
        return f"Noted: {prompt.messages[-1].text}"
    told = (m.text for m in prompt.messages if m.text.startswith("My name"))
    return next(told, "I do not know.").replace("My", "Your", 1)


async def _talk(
    console: Console,
    model: Model,
    storage: str,
    customers: list[_Customer],
    questions: tuple[str, ...],
) -> None:
    """Open a runtime, have everyone ask each question, and check what it stored."""
    agents = {
        customer.key: Agent(WitnessedModel(model, _SYSTEM, customer.witness), system=_SYSTEM)
        for customer in customers
    }
    limits = Limits(max_sessions=_MAX_SESSIONS)
    at_once = anyio.Semaphore(_AT_ONCE)
    progress = Progress(
        BarColumn(16), MofNCompleteColumn(), "turns  {task.description}", console=console
    )
    bar = progress.add_task("", total=len(customers) * len(questions))

    async def converse(customer: _Customer) -> None:
        key, witness = customer.key, customer.witness
        chat = rt.scope(tenant=key.tenant, user=key.user, source=key.source).session(
            key.conversation
        )
        for question in questions:
            text = question.format(name=customer.name, order=customer.order)
            prompts = witness.prompts
            witness.transcript.append(("user", text))
            async with at_once:
                reply = await chat.send(text)
            witness.transcript.append(("assistant", reply.text))
            if witness.prompts == prompts:
                witness.lost.append(f"{text!r} never reached its model")
            cache = rt.statistics().registry
            state = f"{cache.sessions} in memory, {cache.loads} loads, {cache.evictions} evictions"
            progress.update(bar, advance=1, description=state)
        async with at_once:
            witness.compare("the history", [(m.role, m.text) for m in await chat.history()])

    async with open_runtime(agents.__getitem__, storage=storage, limits=limits) as rt:
        with progress:
            async with anyio.create_task_group() as tasks:
                for customer in customers:
                    tasks.start_soon(converse, customer)


def _report(console: Console, customers: list[_Customer]) -> int:
    table = Table("Tenant", "User", "Said their name is", _AFTER_RESTART[-1])
    for customer in customers[: 2 * len(_TENANTS)]:
        key = customer.key
        table.add_row(key.tenant, key.user, customer.name, one_line(customer.last_reply))
    console.print("", table)
    recalled = sum(c.name.lower() in c.last_reply.lower() for c in customers)
    console.print(f"{recalled} of {len(customers)} sessions recalled their name after the restart.")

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
