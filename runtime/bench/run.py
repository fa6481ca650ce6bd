"""Carry out a plan."""

import os
import platform
from contextlib import AbstractAsyncContextManager, nullcontext
from datetime import UTC, datetime
from importlib.metadata import version

import anyio

from runtime.bench.checks import Checker
from runtime.bench.embedded import open_embedded
from runtime.bench.machine import allow_many_sockets
from runtime.bench.plan import Plan, Served
from runtime.bench.results import Result, Step
from runtime.bench.scripted import ScriptedProcess, scripted_process
from runtime.bench.served import open_served
from runtime.bench.step import Watcher, run_step
from runtime.bench.sweep import keeps_target, next_level
from runtime.bench.target import Target


def run_plan(plan: Plan, watcher: Watcher) -> Result:
    """If the watcher stops the run, the result holds what was done until then."""
    allow_many_sockets()
    started = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    with scripted_process(plan.script) if plan.script else nullcontext() as scripted:
        steps = anyio.run(
            _run_steps,
            plan,
            scripted,
            watcher,
            backend="trio" if plan.loop == "trio" else "asyncio",
            backend_options={"use_uvloop": True} if plan.loop == "uvloop" else {},
        )
    machine = {
        "Machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "Versions": f"{version('session-runtime')} on Python {platform.python_version()}",
    }
    return Result(
        started=started,
        setup=plan.describe() | machine,
        latency_target=plan.sweep.latency if plan.sweep else None,
        interrupted=watcher.stopped,
        steps=steps,
    )


async def _run_steps(plan: Plan, scripted: ScriptedProcess | None, watcher: Watcher) -> list[Step]:
    load, script, sweep, steps = plan.load, plan.script, plan.sweep, []
    rounds = script.tool_rounds if script else 0
    while True:
        checker = Checker(
            load.message_chars, script.chunks if script else None, rounds, plan.window
        )
        async with _open_target(plan, scripted) as target:
            step = await run_step(load, target, checker, scripted, watcher)
        steps.append(step)
        if sweep is None or watcher.stopped or not step.is_sound:
            return steps
        step.kept_target = keeps_target(step, sweep.latency, script.faults if script else 0)
        tried = {each.load.level: bool(each.kept_target) for each in steps}
        if (level := next_level(tried, sweep.ceiling)) is None:
            return steps
        load = plan.load.at(level)


def _open_target(
    plan: Plan, scripted: ScriptedProcess | None
) -> AbstractAsyncContextManager[Target]:
    if isinstance(plan.target, Served):
        return open_served(plan.target)
    rounds = plan.script.tool_rounds if plan.script else 0
    return open_embedded(plan.target, scripted.base_url if scripted else None, rounds, plan.window)
