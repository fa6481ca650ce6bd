"""A graph's interrupts as the calls that a turn waits for.

`HumanInTheLoopMiddleware` asks about tool calls, so those calls wait. Any other interrupt becomes a
call of its own, named "interrupt", which is in the transcript and not in the graph's messages.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage
from langgraph.types import Interrupt
from pydantic_core import to_json

from runtime import RoundCall, TurnContext
from runtime.adapters.langgraph.tools import ToolCalls, source_of, to_call
from runtime.model import ToolCall

_ASKED, _ANSWERS = "langgraph_asked", "langgraph_answers"


class _Question(NamedTuple):
    """What one interrupt waits for. `form` is how its value is made from the calls' decisions."""

    form: Literal["plain", "review", "reviews"]
    calls: list[ToolCall]
    answers: list[str]
    # The place of the message that made the calls, unless they stand for the interrupt.
    at: int | None = None


class Interrupts:
    def __init__(self, turn: TurnContext, tools: ToolCalls, asks_for_approval: bool) -> None:
        self._turn = turn
        self._tools = tools
        self._asks_for_approval = asks_for_approval

    async def ask(
        self, raised: Sequence[Interrupt], messages: Sequence[BaseMessage]
    ) -> tuple[list[str], list[str]]:
        """Put the interrupts in a round, and return the calls to approve and those to answer.

        A round is about one message. The interrupts that do not fit in it are raised again later.
        """
        tools = self._tools
        questions = {each.id: self._question_of(each, messages) for each in raised}
        at = next(iter(questions.values())).at
        questions = {key: each for key, each in questions.items() if each.at == at}
        calls = [call for each in questions.values() for call in each.calls]
        source = "interrupt" if at is None else source_of(messages, at)
        if not tools.can_wait(source, [call.id for call in calls]):
            await tools.close_round()
            await (tools.begin(source, calls) if at is None else tools.begin_for(messages, at))
        asked = {
            key: [each.form, [call.id for call in each.calls], at is None]
            for key, each in questions.items()
        }
        self._turn.keep(_ASKED, asked)
        answers = [call_id for each in questions.values() for call_id in each.answers]
        return [call.id for call in calls if call.id not in answers], answers

    async def answers(self, pending: Collection[str]) -> dict[str, Any]:
        """Return the value that resumes each of the `pending` interrupts that has been decided."""
        turn = self._turn
        known = {key: value for each in turn.kept(_ANSWERS) for key, value in each.items()}
        calls = {call.id: call for call in turn.calls}
        [asked] = turn.kept(_ASKED)[-1:] or [{}]
        for key, (form, ids, stands_in) in asked.items():
            if key in known or not all(_is_decided(calls.get(each)) for each in ids):
                continue
            known[key] = _value_of(form, [calls[each] for each in ids])
            turn.keep(_ANSWERS, {key: known[key]})
            for call_id in ids:
                if stands_in:
                    await turn.finish_call(call_id, "Approved.")
                else:
                    self._tools.take_decision(call_id)
        return {key: value for key, value in known.items() if key in pending}

    def _question_of(self, interrupt: Interrupt, messages: Sequence[BaseMessage]) -> _Question:
        name = f"interrupt-{interrupt.id[:20]}"
        form, actions = _actions_in(interrupt.value)
        if not actions:
            shown = {"value": interrupt.value}
            if interrupt.response_schema is not None:
                shown["response_schema"] = interrupt.response_schema
            call = ToolCall(name, "interrupt", to_json(shown, fallback=str).decode())
            return _Question("plain", [call], [] if self._asks_for_approval else [name])
        at, calls = _find(actions, messages)
        if at is None:  # They are the calls of an agent that a tool runs.
            calls = [
                ToolCall(f"{name}-{n}", each["name"], to_json(each["args"], fallback=str).decode())
                for n, each in enumerate(actions)
            ]
        answers = [
            call.id
            for call, each in zip(calls, actions, strict=True)
            if "approve" not in each["allowed"] and "respond" in each["allowed"]
        ]
        return _Question(form, calls, answers, at)


def _actions_in(value: Any) -> tuple[Literal["review", "reviews"], list[dict[str, Any]]]:
    """Return the calls that `HumanInTheLoopMiddleware` asks about, in either of its modes."""
    match value:
        case {"action_requests": [*requests], "review_configs": [*configs]}:
            allowed = {each["action_name"]: each["allowed_decisions"] for each in configs}
            return "reviews", [{**each, "allowed": allowed[each["name"]]} for each in requests]
        case {"type": "tool_approval", "name": str(), "args": dict()}:
            return "review", [{**value, "allowed": ["approve"]}]
    return "reviews", []


def _find(
    actions: Sequence[Mapping[str, Any]], messages: Sequence[BaseMessage]
) -> tuple[int | None, list[ToolCall]]:
    """Return the place of the latest message that makes all these calls, and the calls."""
    for at in reversed(range(len(messages))):
        if not isinstance(message := messages[at], AIMessage):
            continue
        left, found = list(message.tool_calls), []
        for action in actions:
            for call in left:
                is_same = (call["name"], call["args"]) == (action["name"], action["args"])
                if is_same and action.get("tool_call_id", call["id"]) == call["id"]:
                    left.remove(call)
                    found.append(to_call(call))
                    break
        if len(found) == len(actions):
            return at, found
    return None, []


def _is_decided(call: RoundCall | None) -> bool:
    return call is not None and call.state in ("approved", "finished")


def _value_of(form: str, calls: Sequence[RoundCall]) -> Any:
    if form != "plain":
        decisions = [_decision_of(call) for call in calls]
        return decisions[0] if form == "review" else {"decisions": decisions}
    if (result := calls[0].result) is None or result.is_error:
        return result is None
    try:
        return json.loads(result.text, parse_constant=str)
    except (ValueError, RecursionError):
        return result.text


def _decision_of(call: RoundCall) -> dict[str, str]:
    if call.result is None:
        return {"type": "approve"}
    return {"type": "reject" if call.result.is_error else "respond", "message": call.result.text}
