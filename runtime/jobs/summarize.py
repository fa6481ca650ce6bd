"""Bring one session's summary up to date.

The turns since the last summary are split into pieces, and the model extends the summary by one
piece at a time. Storage accepts each result only if the summary that it builds on is still the
latest. If it is not, the work begins again from the one that is.
"""

from functools import partial

from runtime.agent.caller import ModelCaller
from runtime.errors import ErrorKind, ModelError
from runtime.memory.budget import TokenCounter, estimate_tokens
from runtime.memory.cleaning import CleanTurn, clean_backwards
from runtime.memory.kinds import RollingSummary
from runtime.memory.summary_prompt import TranscriptPart, split, summary_prompt
from runtime.memory.window import reach_of, select
from runtime.sessions.log import TurnLog
from runtime.sessions.services import Services
from runtime.sessions.store import Tail, extend_tail
from runtime.storage.live_turns import read_live
from runtime.storage.memory_writes import ProposeSummary
from runtime.values.charges import Purpose
from runtime.values.fallback import Fallback
from runtime.values.limits import Priority
from runtime.values.model import Model
from runtime.values.progress import past_of
from runtime.values.records import Marks, SessionRecord, Summary

_PAGE = 500
# A refusal withholds the unanswered turns before it, so a page is cleaned with what follows it.
_LOOKAHEAD = 64
_SMALLEST_PIECE = 500
_NO_SUMMARY = Summary(0, "")


async def due_cut(services: Services, session: SessionRecord, memory: RollingSummary) -> int:
    """Return the cut that the session's next turn would make, or else its stored one."""
    known = Tail.empty(session)
    tail, _ = await extend_tail(
        services.reader(session.key), known, session.last_turn, reach_of(memory)
    )
    turns = list(clean_backwards(tail.turns))[::-1]
    cut = select(memory, turns, Marks(session.cut), TokenCounter(estimate_tokens), None).cut
    # Stop before the head: an open turn can still change, and so can the session's last turn.
    return min(cut, session.head - 1)


async def summarize(
    services: Services,
    session: SessionRecord,
    memory: RollingSummary,
    model: Model | Fallback,
    last: int,
) -> bool:
    """Summarize through turn `last`. Each piece is committed, so a rerun goes on from there.

    Return False if the session was deleted meanwhile, or some of those turns were replaced.
    """
    is_same = partial(_has_same_turns, session, last)
    caller = services.caller_for(session.key, session, Priority.LOW, Purpose.SUMMARY)
    piece_chars = memory.piece_chars
    while (
        stored := (await services.reader(session.key).marks(session.id)).latest or _NO_SUMMARY
    ).through < last:
        span = await _read_span(services, session, stored.through + 1, last)
        if not is_same(await services.reader(session.key).session(session.key)):
            return False
        if not span:  # The rest are replaced turns.
            break
        text = stored.text
        try:
            for piece in split(span, piece_chars):
                if piece.text:
                    text = await _extend_summary(services, caller, memory, model, text, piece)
                if piece.through is None:
                    # The piece ends inside a turn, so no commit will notice a deleted session.
                    if not is_same(await services.reader(session.key).session(session.key)):
                        return False
                    continue
                summary = Summary(piece.through, text)
                proposal = ProposeSummary(
                    session.key, session.id, stored.through, summary, session.replaced
                )
                was_kept = await (receipt := services.submit(proposal)).wait()
                if not is_same(receipt.outcome.session):
                    return False
                if not was_kept:
                    break
                stored = summary
        except ModelError as error:
            piece_chars = _smaller_piece(piece_chars, error)
    return True


async def summarize_rest(
    services: Services, session: SessionRecord, memory: RollingSummary, model: Model | Fallback
) -> str | None:
    """Extend the latest summary by the turns up to the first open one, and store nothing.

    Return None if the session was deleted meanwhile, or some of those turns were replaced.
    """
    reader = services.reader(session.key)
    head = await reader.turns(session.id, session.head, session.head)
    last = session.head - any(turn.record.status.is_open for turn in head)
    done = (await reader.marks(session.id)).latest or _NO_SUMMARY
    is_same = partial(_has_same_turns, session, max(last, done.through))
    caller = services.caller_for(session.key, session, Priority.LOW, Purpose.SUMMARY)
    piece_chars = memory.piece_chars
    while done.through < last and (
        span := await _read_span(services, session, done.through + 1, last)
    ):
        text = done.text
        try:
            for piece in split(span, piece_chars):
                if not is_same(await reader.session(session.key)):
                    return None
                if piece.text:
                    text = await _extend_summary(services, caller, memory, model, text, piece)
                if piece.through is not None:
                    done = Summary(piece.through, text)
        except ModelError as error:
            piece_chars = _smaller_piece(piece_chars, error)
    return done.text if is_same(await reader.session(session.key)) else None


def _has_same_turns(session: SessionRecord, last: int, current: SessionRecord | None) -> bool:
    if current is None or current.id != session.id:
        return False
    return current.replaced.through(last) == session.replaced.through(last)


def _smaller_piece(piece_chars: int, error: ModelError) -> int:
    """Return the size to try next, or raise `error` if a smaller piece cannot help."""
    if not error.may_be_history or piece_chars <= _SMALLEST_PIECE:
        raise error
    return piece_chars // 2


async def _read_span(
    services: Services, session: SessionRecord, first: int, last: int
) -> list[CleanTurn]:
    first = session.replaced.by(first) or first
    last = min(last, first + _PAGE - 1)
    end = min(last + _LOOKAHEAD, session.last_turn)
    stored = await read_live(services.reader(session.key), session.id, session.replaced, first, end)
    clean = list(clean_backwards([past_of(turn) for turn in stored]))
    return [turn for turn in reversed(clean) if turn.number <= last]


async def _extend_summary(
    services: Services,
    caller: ModelCaller,
    memory: RollingSummary,
    model: Model | Fallback,
    so_far: str,
    piece: TranscriptPart,
) -> str:
    prompt = summary_prompt(memory, so_far, piece)
    try:
        completion = await caller.ask(model, prompt, TurnLog(services.limits.max_reply_bytes))
    except ModelError as error:
        if error.kind is ErrorKind.CONTENT_FILTER:
            return so_far  # Skip it. It would always be refused, and block all later pieces.
        raise
    # Where a template opens the reasoning itself, only the closing tag is in the text.
    text = completion.message.text.rpartition("</think>")[2].strip()
    if not text or text.startswith("<think>"):
        raise ModelError("The model wrote no summary.", kind=ErrorKind.INCOMPLETE)
    if completion.finish_reason == "length" and so_far and len(text) < memory.summary_chars:
        raise ModelError(
            "The model's output cap cut the new summary off, so the earlier one stays. "
            "Raise the summary model's max_tokens, or lower summary_chars.",
            kind=ErrorKind.INCOMPLETE,
            retryable=False,
        )
    return text[: memory.summary_chars]
