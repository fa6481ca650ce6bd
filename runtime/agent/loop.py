"""The loop of one turn."""

from collections.abc import Sequence

from runtime.agent.agent import Agent
from runtime.agent.caller import Caller, Draft
from runtime.memory.cleaning import clean_backwards
from runtime.memory.prompt import arrange
from runtime.values.messages import PromptMessage
from runtime.values.model import Completion, Prompt
from runtime.values.records import PastTurn


async def answer(
    agent: Agent,
    instructions: str | None,
    past: Sequence[PastTurn],
    question: PromptMessage,
    caller: Caller,
    draft: Draft,
) -> Completion:
    window = agent.memory.select(list(clean_backwards(past))[::-1])
    messages = [message for turn in window for message in turn.messages]
    prompt = Prompt(arrange((agent.system, instructions), [*messages, question]))
    return await caller.ask(agent.model, prompt, draft)
