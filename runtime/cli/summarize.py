"""`summarize`: bring every session's summary up to date, and print whole ones on request."""

import logging
import sys
from argparse import Namespace
from collections import Counter, deque
from dataclasses import asdict
from itertools import groupby, islice

import anyio
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from runtime import (
    Agent,
    Limits,
    RateLimit,
    RollingSummary,
    SessionKey,
    SessionRuntimeError,
    open_runtime,
)
from runtime.cli.arguments import SUMMARY_SIZES
from runtime.cli.model_arguments import chosen_model
from runtime.cli.stored import existing, label, owner_of, print_json
from runtime.cli.terminal import complain, open_console
from runtime.storage.urls import open_storage


def run(args: Namespace) -> int:
    rate_limit = None
    if args.requests_per_minute or args.tokens_per_minute:
        rate_limit = RateLimit(
            requests_per_minute=args.requests_per_minute, tokens_per_minute=args.tokens_per_minute
        )
    model = chosen_model(args, max_tokens=args.max_tokens, rate_limit=rate_limit)
    options = {name: getattr(args, name) for name in (*SUMMARY_SIZES, "prompt")}
    given = {name: value for name, value in options.items() if value is not None}
    agent = Agent(model, memory=RollingSummary(model=model, **given))
    # The runtime's own sweep would log the failures that this command reports.
    logging.getLogger("runtime").addHandler(quiet := logging.NullHandler())
    try:
        return anyio.run(_summarize, agent, args)
    finally:
        logging.getLogger("runtime").removeHandler(quiet)


async def _summarize(agent: Agent, args: Namespace) -> int:
    owner, url, jobs = owner_of(args), existing(args.storage), args.jobs
    async with open_storage(url, create=False):
        pass  # A runtime would set up a database that is not ours.
    bystander = Agent(agent.model)
    chosen: set[SessionKey] = set()
    counts: Counter[str] = Counter()
    running: Counter[str] = Counter()
    console = open_console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), "sessions", TimeRemainingColumn()
    progress = Progress(*columns, console=console, redirect_stdout=False)

    def agent_for(key: SessionKey) -> Agent:
        # The sweep covers the whole database, and must send nobody else's text to this model.
        return agent if key in chosen else bystander

    async def work() -> None:
        while todo:
            # Tenants take turns, and one with long sessions does not gather all the workers.
            tenant = min(islice(todo, jobs), key=running.__getitem__)
            left = todo.pop(tenant)
            key = left.popleft()
            if left:
                todo[tenant] = left
            running[tenant] += 1
            chat = rt.scope(key.tenant, key.user, key.source).session(key.conversation)
            try:
                summary = await chat.summarize(whole=args.whole)
                counts["summarized" if summary else "short"] += 1
                if summary and args.whole:
                    print_json({**asdict(key), "summary": summary})
                    sys.stdout.buffer.flush()
            except SessionRuntimeError as error:
                complain(f"{label(key)}: {error}", console)
                counts["failed"] += 1
            running[tenant] -= 1
            progress.advance(bar)

    # Every piece is committed as it is written, so there is nothing to wait for at Ctrl-C.
    limits = Limits(max_concurrency=jobs, shutdown_grace=0)
    async with open_runtime(agent_for, storage=url, limits=limits) as rt:
        keys = [key async for key in rt.session_keys(*owner, updated_since=args.updated_since)]
        chosen.update(keys)
        todo = {name: deque(own) for name, own in groupby(keys, lambda key: key.tenant)}
        bar = progress.add_task("", total=len(keys))
        with progress:
            async with anyio.create_task_group() as tasks:
                for _ in range(jobs):
                    tasks.start_soon(work)
    print(
        f"Sessions: {counts['summarized']} up to date, {counts['short']} need no summary, "
        f"{counts['failed']} failed.",
        file=sys.stderr if args.whole else sys.stdout,
    )
    return 1 if counts["failed"] else 0
