"""What a caller asks of a turn, checked before anything is stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypedDict

from runtime.agent.agent import Agent
from runtime.errors import InvalidInputError
from runtime.memory.cleaning import is_blank
from runtime.storage.writes import OnBusy
from runtime.validation import check_choice, check_text, encode_metadata
from runtime.values.keys import check_part
from runtime.values.limits import Limits, Priority
from runtime.values.messages import PromptMessage, Role
from runtime.values.records import Claim


class TurnOptions(TypedDict, total=False):
    """The options of `send`, `stream` and `start`."""

    request_id: str | None
    priority: Priority | str
    on_busy: Literal["queue", "reject", "interrupt"]
    context: Any
    agent: Agent | None
    instructions: str | None
    metadata: Mapping[str, Any] | None


@dataclass(frozen=True, slots=True)
class TurnRequest:
    question: PromptMessage
    agent: Agent | None
    instructions: str | None
    metadata: str | None
    priority: Priority
    request_id: str | None
    on_busy: OnBusy
    context: Any
    # The turns whose tools are waiting for this one.
    blocks: tuple[Claim, ...] = ()

    def repeats(self, first: "TurnRequest") -> bool:
        return (self.request_id, self.question) == (first.request_id, first.question)

    @classmethod
    def parse(
        cls, text: str, options: TurnOptions, limits: Limits, blocks: tuple[Claim, ...] = ()
    ) -> Self:
        if unknown := options.keys() - TurnOptions.__optional_keys__:
            known = ", ".join(sorted(TurnOptions.__optional_keys__))
            raise TypeError(f"A turn has no option {min(unknown)!r}. Its options are: {known}.")
        text = check_text("The message", text, limits.max_message_bytes)
        if is_blank(text):
            raise InvalidInputError("The message is empty. Give it some text.")
        agent = check_agent(options.get("agent"))
        instructions = options.get("instructions")
        if instructions is not None:
            instructions = check_text("instructions", instructions, limits.max_message_bytes)
        request_id = options.get("request_id")
        return cls(
            PromptMessage(Role.USER, text),
            agent,
            instructions,
            encode_metadata(options.get("metadata"), limits.max_message_bytes),
            check_choice("priority", options.get("priority", Priority.MEDIUM), Priority),
            None if request_id is None else check_part("request_id", request_id),
            check_choice("on_busy", options.get("on_busy", OnBusy.QUEUE), OnBusy),
            options.get("context"),
            blocks,
        )


def check_agent(agent: Agent | None) -> Agent | None:
    if agent is not None and not isinstance(agent, Agent):
        raise InvalidInputError(f"agent must be an Agent, not {type(agent).__name__}.")
    return agent
