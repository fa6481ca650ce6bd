import anyio
import pytest

from runtime import (
    Agent,
    Limits,
    ModelError,
    Recall,
    SlidingWindow,
    StorageError,
    TokenBudget,
    open_runtime,
)
from runtime.storage.in_memory import MemoryStorage
from runtime.testing import ScriptedModel
from tests.kit import call, dialogue, session, texts

pytestmark = pytest.mark.anyio


def said(*contents):
    roles = ("user", "assistant")
    return [
        {"role": roles[at % 2], "content": text, "created_at": "2024-05-08T10:00:00Z"}
        for at, text in enumerate(contents)
    ]


def agent(model=None, recall=None, **options):
    options = {"memory": SlidingWindow(3), "recall": recall or Recall(timeout=30), **options}
    return Agent(model or ScriptedModel("a"), **options)


def quoted(prompt):
    return [line for line in prompt.messages[-1].text.splitlines() if line.startswith(">")]


async def test_a_match_and_its_neighbours_go_with_the_question_and_are_not_stored(storage):
    model = ScriptedModel("a")
    async with open_runtime(agent(model), storage=storage) as rt:
        await session(rt).append([*said("I adopted two dogs", "Names?\n> Rex"), *dialogue(50)])
        preview = await session(rt).preview("Who adopts a dog?")
        await session(rt).send("Who adopts a dog?")
        await session(rt).send("Thanks")
    assert model.prompts[0].messages == preview.messages
    assert quoted(preview)[:2] == [
        "> 2024-05-08 user: I adopted two dogs",
        "> 2024-05-08 assistant: Names? > Rex",
    ]
    assert texts(preview)[:2] == ["q50", "a50"]
    assert texts(preview)[2].endswith("\nWho adopts a dog?")
    assert [each.reason for each in preview.verdicts[-4:-1]] == ["recalled", *["neighbour"] * 2]
    assert texts(model.prompts[1]) == ["Who adopts a dog?", "a", "Thanks"]


async def test_chinese_is_found_and_a_question_is_never_query_syntax():
    async with open_runtime(agent(), storage="memory://") as rt:
        me = rt.scope("acme", "u1")
        await me.session("zh").append(
            said("我的猫叫小白，住在杭州", "我的天气是很好", "Café NEAR here")
        )
        for query, found in {
            "我的猫叫什么名字？": "我的猫叫小白，住在杭州",
            "杭州": "我的猫叫小白，住在杭州",
            'cafe* AND (t:"x" NOT -^{y}\0': "Café NEAR here",
            "NEAR(": "Café NEAR here",
        }.items():
            assert texts(await me.search(query)) == [found]
        assert await me.search('"*" ！') == await me.search("") == []


async def test_search_finds_the_part_of_a_long_message_and_follows_every_change(storage):
    model = ScriptedModel(["zebra stripes", ModelError("no", kind="content_filter")])
    async with open_runtime(Agent(model), storage=storage) as rt:
        me = rt.scope("acme", "u1")
        await me.session("a").append(said("hay. " * 1000 + "The zebra is here. " + "hay. " * 1000))
        assert rt.statistics().recall.passages == 0
        (hit,) = await me.search("zebras")
        assert (hit.conversation, hit.id) == ("a", (await me.session("a").history())[0].id)
        assert "The zebra is here." in hit.text
        assert len(hit.text) <= 800

        await me.session("b").send("Hello")
        await me.session("b").append(said("zebra poison"))
        await me.session("b").append(said("unanswered"))
        assert len(await me.search("zebra", conversation="B")) == 2
        with pytest.raises(ModelError):
            await me.session("b").send("refused")
        assert texts(await me.search("zebra", conversation="b")) == ["zebra stripes"]

        await rt.erase_user("acme", "u1")
        assert rt.statistics().recall.passages == 0
        assert await me.search("zebra") == []


@pytest.mark.parametrize("budget", [None, TokenBudget(500, reply_tokens=0, count=len)])
async def test_quotes_fit_their_limit_and_the_budget_and_hold_still_in_a_tool_loop(budget):
    model = ScriptedModel([call("missing"), "a"])
    recall = Recall(max_chars=1000, timeout=30)
    async with open_runtime(agent(model, recall, budget=budget), storage="memory://") as rt:
        await session(rt).append(said(*(f"fact number {n}" for n in range(200))))
        await session(rt).send("Which fact?")
    first, second = model.prompts
    if budget:
        assert quoted(first)
        assert max(len("".join(texts(prompt))) for prompt in model.prompts) <= 500
    else:
        assert 950 < len("\n".join(quoted(first))) <= 1000
        assert second.messages[:3] == first.messages
        assert "fact number 199" not in first.messages[-1].text


async def test_a_turn_goes_on_when_recall_fails_or_is_late():
    class Troubled(MemoryStorage):
        trouble = None

        async def scan(self, scan):
            if self.trouble == "down":
                raise StorageError("down")
            await anyio.sleep_forever()

    storage, model = Troubled(), ScriptedModel("a")
    async with open_runtime(agent(model), storage=storage) as rt:
        for storage.trouble, timeout in (("down", 30), ("hung", 0.001)):
            await session(rt).send("q", agent=agent(model, Recall(reach="scope", timeout=timeout)))
        statistics = rt.statistics().recall
    assert (statistics.searches, statistics.failed, statistics.late) == (2, 1, 1)


async def test_the_indexes_in_memory_are_bounded():
    limits = Limits(max_indexed_passages=500)
    async with open_runtime(agent(), storage="memory://", limits=limits) as rt:
        for user in ("a", "b", "c", "d"):
            await session(rt, user=user).append(dialogue(50))
        for user in ("a", "b", "c", "d", "a"):
            assert texts(await rt.scope("acme", user).search("q7")) == ["q7"]
        assert rt.statistics().recall.passages == 200
