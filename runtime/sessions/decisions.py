"""Record a decision on a waiting turn, and carry the turn on if it is the last one."""

import hashlib
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from runtime.agent.agent import Agent
from runtime.agent.tool import fit_result
from runtime.errors import ConflictError, InvalidInputError, NotAllowedError, NotFoundError
from runtime.sessions.parts import Parts
from runtime.sessions.request import TurnRequest
from runtime.storage.resume_writes import Decide
from runtime.values.messages import PromptMessage, Role
from runtime.values.progress import Note, NoteKind, pending_calls
from runtime.values.records import SessionRecord, StoredTurn, now


class Decision(NamedTuple):
    call_id: str
    decision: Literal["approved", "denied", "answered"]
    # A denial's reason, or an answer.
    text: str = ""
    is_error: bool = False
    as_user: bool = False
    context: Any = None
    agent: Agent | None = None

    @property
    def identity(self) -> str:
        """Equal for the same decision. Two denials are the same whatever their reasons."""
        if self.decision != "answered":
            return self.decision
        return hashlib.blake2b(f"{self.is_error}{self.text}".encode(), digest_size=16).hexdigest()


async def decide(parts: Parts, session: SessionRecord, number: int, decision: Decision) -> None:
    services = parts.services
    while True:
        found = await services.storage.turns(session.id, number, number)
        if not found:
            raise NotFoundError("The turn's session was deleted.")
        turn = found[0]
        call = _find_call(turn, decision)
        if _was_decided(turn, decision):
            return
        pending = [each.id for each in pending_calls(turn)]
        if decision.call_id not in pending:
            status = turn.record.status
            why = f"ended as {status}" if not status.is_open else "moved on"
            raise ConflictError(f"The turn has {why}, and no longer waits for this call.")

        data = {
            "id": decision.call_id,
            "index": call["index"],
            "decision": decision.decision,
            "identity": decision.identity,
        }
        write = Decide(
            session.key,
            session_id=session.id,
            number=number,
            size=turn.record.size,
            at=now(),
            note=Note(NoteKind.DECISION, data),
            result=_result(call, decision),
        )
        if len(pending) > 1:
            receipt = services.submit(write)
        else:
            request, resume = _request_to_carry_on(parts, turn, decision)
            write = replace(write, resume=resume, options=request.stored_options())
            receipt = parts.registry.start_run(session.key, request, write.with_claim).acceptance
        if await receipt.wait() is not None:
            return


def _find_call(turn: StoredTurn, decision: Decision) -> Any:
    """Return the call as its WAIT note has it, if this kind of decision can be made on it."""
    calls = (c for note in turn.notes if note.kind == NoteKind.WAIT for c in note.data["calls"])
    call = next((each for each in calls if each["id"] == decision.call_id), None)
    if call is None:
        raise NotFoundError(
            f"Turn {turn.record.number} has not waited for such a call. "
            "Pass the `id` of a call that `pending` gave, and not the model's own id."
        )
    if decision.as_user and call["by"] != "user":
        raise NotAllowedError("Only the host can decide on this call.")
    if (call["kind"], decision.decision) == ("approval", "answered"):
        raise InvalidInputError("This call waits for approval. Approve it or deny it.")
    if (call["kind"], decision.decision) == ("answer", "approved"):
        raise InvalidInputError("The client runs this call. Answer it or deny it.")
    return call


def _was_decided(turn: StoredTurn, decision: Decision) -> bool:
    for note in turn.notes:
        if note.kind == NoteKind.DECISION and note.data["id"] == decision.call_id:
            if note.data["identity"] != decision.identity:
                raise ConflictError(f"This call was already {note.data['decision']}.")
            return True
    return False


def _result(call: Any, decision: Decision) -> PromptMessage | None:
    if decision.decision == "approved":
        return None
    text, is_error = decision.text, decision.is_error
    if decision.decision == "denied":
        reason = f" The reason: {text}" if text.strip() else ""
        text, is_error = f"This call was denied, so it did not run.{reason}", True
    text = fit_result(text, call["max_chars"])
    return PromptMessage(Role.TOOL, text, tool_call_id=call["call_id"], is_error=is_error)


def _request_to_carry_on(
    parts: Parts, turn: StoredTurn, decision: Decision
) -> tuple[TurnRequest, str | None]:
    """Return the request, and the name under which the turn can resume from now on."""
    resume = parts.services.resume
    request, missing = TurnRequest.rebuild(
        turn, resume, decision.context, decision.agent, can_tune=parts.services.tune is not None
    )
    if missing == "sampling":
        raise InvalidInputError(
            "The turn was sent with `sampling=`. Decide in a runtime that has `tune=`."
        )
    if missing:
        raise InvalidInputError(
            f"The turn was sent with `{missing}=`, which is never stored. Pass `{missing}=` with "
            f"this decision{', or set Resume.context' if missing == 'context' else ''}."
        )
    if not request.can_be_rebuilt(resume):
        return request, None
    return request, turn.record.resume or (resume.name if resume else None)
