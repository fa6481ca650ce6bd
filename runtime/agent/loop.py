"""The loop of one turn."""

from collections.abc import Sequence

from runtime.agent.agent import Agent
from runtime.agent.caller import Caller, Draft
from runtime.memory.composer import Composer
from runtime.values.errors import ErrorKind, ModelError
from runtime.values.messages import PromptMessage
from runtime.values.model import Completion


async def answer(
    agent: Agent,
    composer: Composer,
    messages: Sequence[PromptMessage],
    caller: Caller,
    draft: Draft,
) -> Completion:
    while True:
        prompt = composer.compose(messages)
        try:
            return await caller.ask(agent.model, prompt, draft)
        except ModelError as error:
            if error.kind is not ErrorKind.CONTEXT_LENGTH or draft.shown or not composer.shrink():
                raise
