"""The model and the tool of one process."""

import json
import zlib
from contextvars import ContextVar

from runtime import Agent, ModelError, RollingSummary, SlidingWindow, Tool, ToolContext, ToolError
from runtime.values.messages import PromptMessage, Role, ToolCall, Usage
from runtime.values.model import Completion, Endpoint
from tests.simulation.records import Seen, ToolRun, owner_of, word, words

_USAGE = Usage(3, 2)
# The tool is made once, as its schema costs as much as a whole seed.
current_process = ContextVar("current_process")


async def work(job: str, ctx: ToolContext) -> str:
    """Do a job that must not be done twice."""
    process = current_process.get()
    world = process.world
    if not await process.is_alive():
        raise ToolError("The process is dead.")
    world.records.tool_runs.append(ToolRun(ctx.call_id, job))
    world.note("tool", process.name, job)
    world.in_flight += 1
    try:
        world.maybe_strike(process)
        await world.dawdle(0, 0, 0.1, 0.5)
        if world.happens("stuck tool", 0.03):
            await world.dawdle(60)
        if world.happens("failed tool", 0.05):
            raise ToolError("It did not work.")
        return word(owner_of(job), f"done{world.tick()}")
    finally:
        world.in_flight -= 1


_TOOLS = [Tool(work, timeout=2)]


def make_agent(process, window, summaries):
    """With a `window`, the agent forgets. Without, its summaries and digests keep every word."""
    model = Model(process, whole=not window)
    if window:
        memory = SlidingWindow(window)
    else:
        memory = RollingSummary(
            model=model if summaries else None,
            max_messages=4,
            keep_messages=2,
            digest_messages=1000,
            digest_chars=10**6,
            summary_chars=10**6,
        )
    return Agent(model, tools=_TOOLS, memory=memory, max_parallel_tools=2)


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

    def _maybe_fail(self):
        if self._world.happens("failed call", 0.08):
            kind = self._world.random.choice(("unavailable", "rate_limit", "auth"))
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
        world.maybe_strike(self._process)
        self._maybe_fail()
        if world.happens("refusal", 0.05):
            world.records.refused.append(question)
            raise ModelError("The prompt was refused.", kind="content_filter")

        rounds = sum(bool(each.tool_calls) for each in messages[asked:])
        calls = self._calls(session_id, question, rounds)
        text = ""
        for _ in range(world.random.randint(0, 1) + (not calls)):
            await self._wait(0, 0, 0.1, 0.5)
            piece = word(session_id, f"a{world.tick()}")
            sink.text(piece)
            text += piece
            if world.happens("cut stream", 0.05):
                raise ModelError("The stream was cut.", kind="incomplete")
        await self._wait(0, 0, 0, 0.1)
        message = PromptMessage(Role.ASSISTANT, text, calls)
        return Completion(message, "tool_calls" if calls else "stop", _USAGE)

    def _calls(self, session_id, question, rounds):
        plans = ((), (), (), (1,), (2,), (3,), (1, 1))
        plan = plans[zlib.crc32(question.encode()) % len(plans)]
        label = question[question.index(":") + 1 : -1]
        return tuple(
            ToolCall(
                f"c{self._world.tick()}",
                "work",
                json.dumps({"job": word(session_id, f"{label}.{rounds}.{index}")}),
            )
            for index in range(plan[rounds] if rounds < len(plan) else 0)
        )
