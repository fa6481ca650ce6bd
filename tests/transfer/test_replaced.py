import pytest

from runtime import Agent, RollingSummary, open_runtime
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.urls import open_storage
from runtime.testing import ScriptedModel
from runtime.transfer.documents import BadLineError
from tests.kit import call, dialogue, session
from tests.sessions.test_replacing import echo_words, refund, turns_in
from tests.transfer.kit import dump, load

pytestmark = pytest.mark.anyio


async def test_replacements_survive_an_export_and_no_import_brings_their_words_back(database):
    model = ScriptedModel([call("refund", order=42), "Done.", "Fine."])
    agent = Agent(model, tools=[refund], memory=RollingSummary(model=ScriptedModel(echo_words)))
    source = MemoryStorage()
    async with open_runtime(agent, storage=source) as rt:
        chat = session(rt)
        await chat.append(dialogue(60))
        await chat.send("Refund it.")
        await chat.summarize()
        before = await dump(source)
        await chat.send("Better.", replace=3)
        await chat.fork("copy")
        after = await dump(source)

    async with open_storage(database) as storage:
        assert await load(storage, before) == ["new"]
        assert await load(storage, after) == ["updated", "new"]
        assert await load(storage, before + after) == ["unchanged"] * 3
        assert await dump(storage) == after
        with pytest.raises(BadLineError, match="only an earlier one"):
            await load(storage, after.replace(b'"replaces":3', b'"replaces":62'))
    async with open_runtime(agent, storage=database) as rt:
        for name in ("chat", "copy"):
            preview = await session(rt, name).preview("And?")
            assert turns_in(preview) == {1, 2}
            assert "Refunded order 42." in preview.messages[0].text
