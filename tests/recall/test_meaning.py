import re
import sys
from pathlib import Path

import anyio
import pytest

from runtime import Agent, InvalidInputError, ModelError, Recall, SlidingWindow, open_runtime
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.urls import open_storage
from runtime.testing import ScriptedModel
from runtime.values.embeddings import digest, model_id
from tests.kit import dialogue, session
from tests.recall.kit import Topics, reasons, user

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def agent(embeddings, **options):
    recall = Recall(embeddings=embeddings, timeout=60, **options)
    return Agent(ScriptedModel("a"), memory=SlidingWindow(1), recall=recall)


async def test_meaning_keeps_to_its_reach_and_goes_with_its_session(database):
    topics = Topics()
    async with (
        open_runtime(agent(topics, reach="scope"), storage=database) as one,
        open_runtime(agent(topics, reach="scope"), storage=database) as two,
    ):
        places = {
            "own": session(one),
            "sibling": session(one, "other"),
            "deleted": session(one, "deleted"),
            "source": one.scope("acme", "u1", "app").session("chat"),
            "user": session(one, user="u2"),
            "tenant": session(one, tenant="rival"),
        }
        for name, chat in places.items():
            await chat.append(user(f"secret {name}", "filler"))
            await chat.wait_until_indexed()

        async def recalled(**options):
            preview = await session(two).preview("Password?", agent=agent(topics, **options))
            assert reasons(preview)["secret own"] == "similar"
            return sorted(re.findall(r"secret (\w+)", preview.messages[-1].text))

        assert await recalled(reach="scope") == ["deleted", "own", "sibling"]
        storage = one._services.storage
        gone = (await storage.session(places["deleted"].key)).id
        held = gone, model_id(topics), [digest("secret deleted")]
        assert await storage.vectors(*held)
        await places["deleted"].delete()
        assert await storage.vectors(*held) == await storage.vector_marks([gone]) == {}
        assert await recalled(reach="scope") == ["own", "sibling"]
        assert await recalled() == ["own"]


async def test_a_new_model_replaces_the_old_vectors(database):
    old, new = Topics("old"), Topics("new")
    async with open_runtime(agent(old), storage=database) as rt:
        await session(rt).append([*user("My puppy"), *dialogue(120)])
        await session(rt).wait_until_indexed()
    async with open_runtime(agent(new), storage=database) as rt:
        await session(rt).wait_until_indexed()
        assert sorted(new.texts) == sorted(old.texts)
        assert len(new.texts) == 241
        assert reasons(await session(rt).preview("A dog?"))["My puppy"] == "similar"
    async with open_storage(database) as storage:
        stored = await storage.session(session(rt).key)
        assert await storage.vectors(stored.id, model_id(old), [digest("My puppy")]) == {}


async def test_a_passage_is_found_by_words_until_it_is_embedded():
    topics, release = Topics(), anyio.Event()

    async def hold_indexing(texts):
        if "My puppy" in texts:
            await release.wait()

    topics.before = hold_indexing
    async with open_runtime(agent(topics), storage="memory://") as rt:
        await session(rt).append([*user("My puppy"), *dialogue(9)])
        assert reasons(await session(rt).preview("Puppy?"))["My puppy"] == "recalled"
        assert reasons(await session(rt).preview("A dog?")).get("My puppy") != "similar"
        release.set()
        await session(rt).wait_until_indexed()
        assert reasons(await session(rt).preview("A dog?"))["My puppy"] == "similar"


async def test_a_session_deleted_while_it_is_embedded_keeps_no_vector(storage):
    topics = Topics()
    async with open_runtime(agent(topics), storage=storage) as rt:
        ids = []

        async def delete(texts):
            ids.append((await rt._services.storage.session(session(rt).key)).id)
            await session(rt).delete()

        topics.before = delete
        await session(rt).append(user("secret"))
        await session(rt).wait_until_indexed()
        assert len(ids) == 1
        assert await rt._services.storage.vector_marks(ids) == {}


async def test_a_refused_text_or_a_small_batch_limit_holds_up_no_other_text():
    topics = Topics()

    async def refuse(texts):
        if len(texts) > 10:
            raise ModelError("too many", kind="bad_request")
        if "q7" in texts:
            raise ModelError("no", kind="content_filter")

    topics.before = refuse
    async with open_runtime(agent(topics), storage="memory://") as rt:
        await session(rt).append(dialogue(20))
        await session(rt).wait_until_indexed()
    assert set(topics.texts) == {each["content"] for each in dialogue(20)} - {"q7"}


async def test_a_deletion_during_a_search_keeps_the_session_out_of_its_answer():
    class Slow(MemoryStorage):
        after_read = None

        async def turns(self, *span):
            turns = await super().turns(*span)
            if self.after_read:
                act, self.after_read = self.after_read, None
                await act()
            return turns

    storage = Slow()
    async with open_runtime(Agent(ScriptedModel()), storage=storage) as rt:
        await session(rt).append(user("secret"))
        storage.after_read = session(rt).delete
        assert await rt.scope("acme", "u1").search("secret") == []


def test_wrong_embeddings_and_a_missing_extra_are_named(monkeypatch):
    with pytest.raises(InvalidInputError, match="OpenAIEmbeddings or LocalEmbeddings"):
        Recall(embeddings="text-embedding-3-small")
    monkeypatch.setitem(sys.modules, "apsw", None)
    with pytest.raises(InvalidInputError, match="extra 'meaning'"):
        Recall(embeddings=Topics())


async def test_a_stray_cancellation_in_the_embeddings_does_not_fail_a_turn():
    topics = Topics()

    async def cancelled(texts):
        raise anyio.get_cancelled_exc_class()

    topics.before = cancelled
    async with open_runtime(agent(topics, reach="scope"), storage="memory://") as rt:
        assert (await session(rt).send("q")).text == "a"
        assert rt.statistics().recall.words_only == 1


async def test_the_manuals_example_recalls_what_it_has_just_appended(monkeypatch):
    page = (Path(__file__).parents[2] / "docs/recall.md").read_text("utf-8")
    (example,) = [b for b in re.findall(r"```python\n(.*?)```", page, re.S) if "ask_about" in b]
    echo = ScriptedModel(lambda prompt: prompt.messages[-1].text)
    monkeypatch.setattr("runtime.OpenAIResponses", lambda name: echo)
    monkeypatch.setattr("runtime.OpenAIEmbeddings", Topics)
    names = {}
    exec(example, names)
    notes = ["My puppy", *(f"Note {n}" for n in range(200))]
    assert "My puppy" in await names["ask_about"](notes, "A dog?")
