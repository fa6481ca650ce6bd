"""The prompt that a session's next turn would send."""

from runtime.agent.agent import frame_of, with_mcp_tools
from runtime.memory.cleaning import shorten
from runtime.memory.preview import Preview, Reason, Verdict, composer_for, explain
from runtime.memory.window import reach_of
from runtime.recall.finder import Finder
from runtime.sessions.replacing import with_effects
from runtime.sessions.request import TurnRequest
from runtime.sessions.services import Services
from runtime.storage.live_turns import read_live
from runtime.values.keys import SessionKey
from runtime.values.messages import plain_text
from runtime.values.progress import past_of
from runtime.values.records import Marks, StoredTurn, message_id


async def preview(
    services: Services, finder: Finder, key: SessionKey, request: TurnRequest, recall: bool
) -> Preview:
    storage, question = services.reader(key), request.question
    agent = request.agent or await services.agent_for(key)
    agent = await with_mcp_tools(agent, services.mcp, key)
    session = await storage.session(key)
    stored: list[StoredTurn] = []
    marks = Marks()
    if session is not None:
        marks = await storage.marks(session.id)
        last, replaced = session.last_turn, session.replaced
        marks = await with_effects(storage, session, marks, agent, last)
        # One more, since the last message may be the question itself.
        reach = span = reach_of(agent.memory) + 1
        while True:
            first = replaced.start_of_last(span, last)
            stored = await read_live(storage, session.id, replaced, first, last)
            if first == 1 or shorten([past_of(turn) for turn in stored], reach)[1]:
                break
            span *= 4

    past = [past_of(turn) for turn in stored]
    composer = composer_for(
        frame_of(agent, request.instructions, services.limits, request.output_for(agent)),
        past,
        marks,
        question,
    )
    if recall and agent.recall is not None:
        last = composer.turns[-1].number if composer.turns else 0
        await finder.recall(agent.recall, key, plain_text(question), composer, last)
    messages, reasons = explain(composer, past, question)

    rows = (row for turn in stored for row in turn.messages)
    verdicts = {}
    for row, reason in zip(rows, reasons, strict=True):
        name = message_id(session.id if session else 0, row.turn, row.seq)
        verdicts[name] = Verdict(name, row.content.role, row.content.text, reason)
    recalled = []
    for passage, _, is_neighbour, by_meaning in composer.recalled:
        verdicts.pop(name := message_id(*passage[:3]), None)
        match = Reason.SIMILAR if by_meaning else Reason.RECALLED
        reason = Reason.NEIGHBOUR if is_neighbour else match
        recalled.append(Verdict(name, passage.role, passage.text, reason))
    asked = Verdict(None, question.role, question.text, Reason.QUESTION)
    return Preview(messages, (*verdicts.values(), *recalled, asked), composer.window.cut)
