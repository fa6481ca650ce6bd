"""Many requests to one session at once."""

import anyio
import pytest

from runtime import Agent, Limits, SessionBusyError, TurnCancelledError, open_runtime
from runtime.sessions.run import TurnRun
from runtime.testing import ScriptedModel
from tests.kit import session, statuses

pytestmark = pytest.mark.trio


@pytest.mark.parametrize("on_busy", ["queue", "interrupt"])
@pytest.mark.parametrize("with_ids", [False, True])
async def test_a_burst_keeps_open_turns_bounded_at_a_linear_cost(on_busy, with_ids, monkeypatch):
    observe, open_counts, accepted = TurnRun.observe, [], []

    def counted(run, session, open_turns):
        open_counts.append(len(open_turns))
        observe(run, session, open_turns)

    async def send(chat, number):
        options = {"on_busy": on_busy, "request_id": str(number) if with_ids else None}
        try:
            accepted.append(await chat.start("q", **options))
        except SessionBusyError:
            return

    monkeypatch.setattr(TurnRun, "observe", counted)
    async with open_runtime(Agent(ScriptedModel()), storage="memory://") as rt:
        async with anyio.create_task_group() as tasks:
            for number in range(600):
                tasks.start_soon(send, session(rt), number)
        await max(accepted, key=lambda turn: turn.number).result()
        assert len(await statuses(session(rt))) == len(accepted)
    assert max(open_counts) <= 32
    assert len(open_counts) < 600 * 40


@pytest.mark.parametrize("limit", [1, 32])
async def test_a_full_session_can_be_interrupted_again_and_again(limit):
    model = ScriptedModel(lambda p: "ok" if p.messages[-1].text.endswith("!") else anyio.Event())
    limits = Limits(max_pending_per_session=limit)
    async with open_runtime(Agent(model), storage="memory://", limits=limits) as rt:
        turns = [await session(rt).start("q") for _ in range(limit)]
        turns += [await session(rt).start("no", on_busy="interrupt") for _ in range(20)]
        assert (await session(rt).send("now!", on_busy="interrupt")).text == "ok"
        for turn in turns:
            with pytest.raises(TurnCancelledError):
                await turn.result()
