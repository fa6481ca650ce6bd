"""Record a decision on a waiting turn, and carry the turn on if it is the last one."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import anyio

from runtime.agent.agent import AnyAgent
from runtime.agent.tool import fit_result
from runtime.errors import ConflictError, InvalidInputError, NotAllowedError, NotFoundError
from runtime.sessions.registry import SessionRegistry
from runtime.sessions.request import TurnRequest
from runtime.sessions.resume import Resume
from runtime.sessions.services import Services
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
    agent: AnyAgent | None = None

    @property
    def identity(self) -> str:
        """Equal for the same decision. Two denials are the same whatever their reasons."""
        if self.decision != "answered":
            return self.decision
        text = self.text
        with suppress(ValueError, RecursionError):  # The order of an object's keys means nothing.
            text = json.dumps(json.loads(text), sort_keys=True)
        return hashlib.blake2b(f"{self.is_error}{text}".encode(), digest_size=16).hexdigest()


class _TurnLock:
    """`anyio.Lock` cannot be held weakly."""

    def __init__(self) -> None:
        self.lock = anyio.Lock()


class Decisions:
    """Makes one decision on a turn at a time. Of several at once, all but one would retry."""

    def __init__(self, services: Services, registry: SessionRegistry) -> None:
        self._services = services
        self._registry = registry
        self._locks: WeakValueDictionary[tuple[int, int], _TurnLock] = WeakValueDictionary()

    async def make(self, session: SessionRecord, number: int, decision: Decision) -> None:
        turn_lock = self._locks.setdefault((session.id, number), _TurnLock())
        async with turn_lock.lock:
            await _decide(self._services, self._registry, session, number, decision)


async def _decide(
    services: Services,
    registry: SessionRegistry,
    session: SessionRecord,
    number: int,
    decision: Decision,
) -> None:
    while True:
        found = await services.reader(session.key).turns(session.id, number, number)
        if not found:
            raise NotFoundError("The turn's session was deleted.")
        turn = found[0]
        call = _find_call(turn, decision)
        if _was_decided(turn, decision):
            return
        pending = {each.id: each.by for each in pending_calls(turn)}
        if decision.call_id not in pending:
            failure = turn.record.failure
            raise ConflictError(
                f"The turn is {turn.record.status}, and no longer waits for this call."
                + (f" {failure.message}" if failure else "")
            )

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
        if left := [by for call_id, by in pending.items() if call_id != decision.call_id]:
            receipt = services.submit(replace(write, awaits_user="host" not in left))
        elif _belongs_to_another_app(turn, services.resume) and decision.agent is None:
            receipt = services.submit(replace(write, suspend=True))
        else:
            request, resume = _request_to_carry_on(services, turn, decision)
            # Built first, so that its failure does not use up the decision.
            request = await request.with_context(session.key)
            write = replace(write, resume=resume, options=request.stored_options())
            receipt = registry.start_run(session.key, request, write.with_claim).acceptance
        if await receipt.wait() is not None:
            return


def _belongs_to_another_app(turn: StoredTurn, resume: Resume | None) -> bool:
    return resume is not None and turn.record.resume not in (None, resume.name)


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
    services: Services, turn: StoredTurn, decision: Decision
) -> tuple[TurnRequest, str | None]:
    """Return the request, and the name under which the turn can resume from now on."""
    resume = services.resume
    request, missing = TurnRequest.rebuild(
        turn, resume, decision.context, decision.agent, can_tune=services.tune is not None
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
