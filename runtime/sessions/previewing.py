"""The prompt that a session's next turn would send."""

from runtime.agent.agent import frame_of
from runtime.memory.cleaning import shorten
from runtime.memory.preview import Preview, Reason, Verdict, explain
from runtime.sessions.registry import SessionRegistry
from runtime.sessions.request import TurnRequest
from runtime.sessions.transcript import message_id
from runtime.values.keys import SessionKey
from runtime.values.records import Marks, StoredTurn


async def preview(registry: SessionRegistry, key: SessionKey, request: TurnRequest) -> Preview:
    storage, question = registry.storage, request.question
    agent = request.agent or await registry.agent_for(key)
    session = await storage.session(key)
    stored: list[StoredTurn] = []
    marks = Marks()
    if session is not None:
        marks = await storage.marks(session.id)
        # One more, since the last message may be the question itself.
        reach = span = agent.memory.reach + 1
        while True:
            first = max(session.last_turn - span + 1, 1)
            stored = await storage.turns(session.id, first, session.last_turn)
            if first == 1 or shorten([turn.to_past() for turn in stored], reach)[1]:
                break
            span *= 4

    past = [turn.to_past() for turn in stored]
    messages, reasons, cut = explain(frame_of(agent, request.instructions), past, marks, question)
    rows = (row for turn in stored for row in turn.messages)
    verdicts = [
        Verdict(message_id(session.id, row), row.content.role, row.content.text, reason)
        for row, reason in zip(rows, reasons, strict=True)
        if session is not None
    ]
    verdicts.append(Verdict(None, question.role, question.text, Reason.QUESTION))
    return Preview(messages, tuple(verdicts), cut)
