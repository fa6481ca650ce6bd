"""The model and the tools of one process."""

import json
import zlib
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import partial

import trio

from runtime import (
    Agent,
    Approval,
    Handler,
    ModelError,
    OutcomeUnknownError,
    RollingSummary,
    SlidingWindow,
    Tool,
    ToolContext,
    ToolError,
)
from runtime.values.messages import PromptMessage, Role, ToolCall, Usage
from runtime.values.model import Completion, Endpoint
from tests.simulation.records import (
    LOOK,
    PAY,
    PICK,
    WORK,
    Seen,
    Step,
    ToolRun,
    label_of,
    owner_of,
    word,
    words,
)

_USAGE = Usage(3, 2)
# The tools are made once, as a schema costs as much as a whole seed.
current_process = ContextVar("current_process")


async def _run_tool(name, job, ctx):
    process = current_process.get()
    world = process.world
    if not await process.is_alive():
        raise ToolError("The process is dead.")
    world.records.tool_runs.append(ToolRun(ctx.call_id, job, name, world.tick(), ctx.context))
    world.note(name, process.name, job)
    world.in_flight += 1
    try:
        world.maybe_strike(process)
        try:
            await world.dawdle(*((0, 0.5, 1.5) if world.has_bursts else (0, 0, 0.1, 0.5)))
        except trio.Cancelled:
            world.records.cut_short += [ctx.call_id] * process.is_up
            raise
        if world.happens("stuck tool", 0.03):
            await world.dawdle(60)
        if world.happens("failed tool", 0.05):
            raise ToolError("It did not work.")
        return word(owner_of(job), f"done{world.tick()}")
    finally:
        world.in_flight -= 1


def _tool(name, **options):
    async def run(job: str, ctx: ToolContext) -> str:
        """Do a job."""
        return await _run_tool(name, job, ctx)

    return Tool(run, name=name, timeout=2, **options)


_EXPIRY = timedelta(seconds=4)
_TOOLS = [
    _tool(WORK),
    _tool(LOOK, repeatable=True),
    _tool(PAY, approval=Approval(expires=_EXPIRY)),
    Tool.from_schema(PICK, "Ask the client.", {"type": "object"}, expires=_EXPIRY),
]


def make_agent(process):
    setup = process.world.setup
    window = setup.window
    tools = _TOOLS[: 1 if process.is_format_1 else 4 if setup.has_tools_that_wait else 2]
    model = Model(process, whole=not window)
    if window:
        memory = SlidingWindow(window)
    else:
        memory = RollingSummary(
            model=model if setup.summaries else None,
            max_messages=4,
            keep_messages=2,
            digest_messages=1000,
            digest_chars=10**6,
            summary_chars=10**6,
        )
    options = {"tools": tools, "memory": memory, "max_parallel_tools": 2}
    if process.world.has_handlers:
        return Handler(partial(_handle, process, model), **options)
    return Agent(model, **options)


async def _handle(process, model, turn):
    """Take a step of each kind, and then go on as an agent does."""
    world = process.world

    async def work(name):
        result = world.tick()
        if await process.is_alive():
            world.records.steps_run.append(Step(turn.question, turn.number, name, result))
            world.note("step", process.name, turn.question, name)
            world.maybe_strike(process)
            await world.dawdle(0, 0, 0.1, 0.5)
        return result

    for name in (WORK, LOOK):
        with suppress(OutcomeUnknownError):
            result = await turn.step(name, work, name, repeatable=name == LOOK)
            world.records.steps_returned.append(Step(turn.question, turn.number, name, result))
    await turn.run_tools()
    while calls := (await turn.ask(model)).message.tool_calls:
        await turn.begin_round(calls)
        await turn.run_tools()


class Model:
    """Like a real one, it decides from its prompt alone which of a question's jobs are left."""

    endpoint = Endpoint("simulated://", "model")
    rate_limit = max_tokens = None
    max_retries = 1

    def __init__(self, process, whole):
        self._process = process
        self._world = process.world
        self._whole = whole
        self._prompts = []

    def render(self, prompt):
        self._prompts.append(prompt)
        return str(len(self._prompts) - 1)

    async def run(self, call, connections, sink):
        self._world.in_flight += 1
        try:
            await self._wait(0)
            prompt = self._prompts[int(call.text)]
            if prompt.tools:
                return await self._answer(call.session_id, prompt, sink)
            return await self._summarize(call.session_id, prompt, sink)
        finally:
            self._world.in_flight -= 1

    async def _wait(self, *seconds):
        await self._world.dawdle(*seconds)
        if not await self._process.is_alive():
            raise ModelError("The process is dead.", kind="auth")

    def _maybe_fail(self, question=None):
        if self._world.happens("failed call", 0.08):
            kind = self._world.random.choice(("unavailable", "rate_limit", "auth"))
            self._world.records.failed += [question] if question else []
            raise ModelError("The call failed.", kind=kind)

    async def _summarize(self, session_id, prompt, sink):
        self._world.records.prompts.append(Seen(session_id, prompt, None))
        self._world.note("summary", self._process.name, session_id)
        await self._wait(0, 0.1, 0.5, 3)
        self._maybe_fail()
        text = " ".join(["Summary:", *words(prompt.messages[-1].text)])
        sink.text(text)
        return Completion(PromptMessage(Role.ASSISTANT, text), "stop", _USAGE)

    async def _answer(self, session_id, prompt, sink):
        world, messages = self._world, prompt.messages
        asked = max(index for index, each in enumerate(messages) if each.role is Role.USER)
        question = words(messages[asked].text)[-1]
        world.records.prompts.append(Seen(session_id, prompt, question, self._whole))
        world.note("prompt", self._process.name, question)
        if question == world.killer:
            world.note("kill", self._process.name)
            world.records.kills.append(question)
            self._process.crash()
            await self._wait(0)
        world.maybe_strike(self._process)
        self._maybe_fail(question)
        if world.happens("refusal", 0.05):
            world.records.refused.append(question)
            raise ModelError("The prompt was refused.", kind="content_filter")

        rounds = sum(bool(each.tool_calls) for each in messages[asked:])
        calls = self._calls(session_id, question, rounds, prompt.tools)
        text = ""
        for _ in range(world.random.randint(0, 1) + (not calls)):
            await self._wait(0, 0, 0.1, 0.5)
            piece = word(session_id, f"a{world.tick()}")
            sink.text(piece)
            text += piece
            world.maybe_strike(self._process)
            if world.happens("cut stream", 0.05):
                world.records.failed.append(question)
                raise ModelError("The stream was cut.", kind="incomplete")
        await self._wait(0, 0, 0, 0.1)
        message = PromptMessage(Role.ASSISTANT, text, calls)
        return Completion(message, "tool_calls" if calls else "stop", _USAGE)

    def _calls(self, session_id, question, rounds, tools):
        plans = ((), (), (), (1,), (2,), (3,), (1, 1))
        plan = plans[zlib.crc32(question.encode()) % len(plans)]
        label = label_of(question)
        names = [tool.name for tool in tools for _ in range(3 if tool.name == PAY else 1)]
        return tuple(
            ToolCall(
                f"c{self._world.tick()}",
                self._world.random.choice(names),
                json.dumps({"job": word(session_id, f"{label}.{rounds}.{index}")}),
            )
            for index in range(plan[rounds] if rounds < len(plan) else 0)
        )
