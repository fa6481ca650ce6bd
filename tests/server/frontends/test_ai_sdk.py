"""The real `ai` 6 and 7 on Node, against a real server."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import pytest

from runtime import Agent, Limits, ModelError, Quota, TenantLimit, Tool
from runtime.storage.writes import End
from runtime.testing import ScriptedModel, Thought, ToolCall
from tests import node
from tests.kit import FlakyStorage, once
from tests.server.frontends.kit import API, PNG_URL, Shop
from tests.server.kit import bearer, serving

pytestmark = pytest.mark.anyio

PICK = {"pick": {"description": "Ask for a day.", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"  # These are about the client. test_intents.py runs on every loop.


class Client:
    def __init__(self, run, version):
        self._run = run
        self.version = version

    async def do(self, script):
        """Run JavaScript that has `chat`, and return the chat's state after it."""
        state = await self._run(script)
        self.state = SimpleNamespace(**{"error": None, "finished": None, **state})
        return self.state

    async def load(self, server, **options):
        headers = {**bearer("ann"), **({"X-AI-SDK-Version": "7"} if self.version == 7 else {})}
        options = json.dumps({"headers": headers, **options})
        return await self.do(f"await load('{server.url}{API}', {options})")

    async def send(self, text, **fields):
        return await self.do(f"await chat.sendMessage({json.dumps({'text': text, **fields})})")

    async def approve(self, part, approved=True, **fields):
        answer = json.dumps({"id": part["approval"]["id"], "approved": approved, **fields})
        return await self.do(f"await andSend(() => chat.addToolApprovalResponse({answer}))")

    async def answer(self, part, **fields):
        answer = json.dumps({"tool": "pick", "toolCallId": part["toolCallId"], **fields})
        return await self.do(f"await andSend(() => chat.addToolOutput({answer}))")


@pytest.fixture(scope="module", params=[6, 7])
def client(request):
    node.require(f"ai{request.param}")
    with node.scripting("ai_sdk_chat.mjs", f"ai{request.param}") as run:
        yield Client(run, request.param)


@asynccontextmanager
async def chatting(client, agent, *, body=None, ended=False, **options):
    options = {"routes": ["ai-sdk"], "limits": Limits(shutdown_grace=0), **options}
    async with serving(agent, **options) as server:
        await client.load(server, body=body, ended=ended)
        yield server


def texts(state):
    return [
        "".join(part["text"] for part in message["parts"] if part["type"] == "text")
        for message in state.messages
    ]


def tools(state, at=-1):
    return [part for part in state.messages[at]["parts"] if part["type"].startswith("tool-")]


async def assert_a_reload_shows_the_same(client, server):
    def essence(state):
        fields = ("type", "text", "state", "toolCallId", "input", "output", "errorText")
        return [
            (
                message["id"],
                message.get("metadata") if message["role"] == "assistant" else None,
                [[part.get(name) for name in fields] for part in message["parts"]],
            )
            for message in state.messages
        ]

    live = essence(client.state)
    assert essence(await client.load(server)) == live


async def test_submit_edit_and_regenerate_keep_the_client_and_the_store_alike(client):
    model = ScriptedModel([f"Reply {number}." for number in range(1, 8)])
    async with chatting(client, model) as server:
        await client.send("One")
        state = await client.send("Two")
        assert texts(state) == ["One", "Reply 1.", "Two", "Reply 2."]
        assert (state.status, state.finished) == ("ready", "stop")
        assert texts(await client.do("await chat.regenerate()"))[2:] == ["Two", "Reply 3."]
        await assert_a_reload_shows_the_same(client, server)

        state = await client.do("await chat.regenerate({messageId: chat.messages[1].id})")
        assert texts(state) == ["One", "Reply 4."]
        first = state.messages[0]["id"]
        for text, reply in (("Uno", "Reply 5."), ("One", "Reply 6."), ("Uno", "Reply 7.")):
            assert texts(await client.send(text, messageId=first)) == [text, reply]
        await assert_a_reload_shows_the_same(client, server)
        assert [each.text for each in model.prompts[-1].messages] == ["Uno"]


async def test_the_ids_of_turns_that_came_another_way_can_be_regenerated_and_edited(client):
    async with chatting(client, ScriptedModel()) as server:
        await server.session("chat").append([{"role": "assistant", "content": "Welcome."}])
        for text in ("One", "Two"):
            await server.session("chat").send(text)
        await client.load(server)
        state = await client.do("await chat.regenerate()")
        assert state.messages[-1]["metadata"] == {"turn": 4, "status": "completed"}
        state = await client.send("Uno", messageId=state.messages[1]["id"])
        assert texts(state) == ["Welcome.", "Uno", "You said: Uno"]
        await assert_a_reload_shows_the_same(client, server)


async def test_a_file_is_stored_served_and_kept_through_an_edit(client):
    model = ScriptedModel("A dot.")
    file = {"type": "file", "mediaType": "image/png", "filename": "a.png", "url": PNG_URL}
    async with chatting(client, model) as server:
        await client.send("What is it?", files=[file])
        question = (await client.load(server)).messages[0]
        stored = question["parts"][0]
        assert {**stored, "url": PNG_URL} == file
        assert (await server.http.get(stored["url"])).content.startswith(b"\x89PNG")
        await client.do("await chat.regenerate()")
        state = await client.send("And now?", files=[stored], messageId=question["id"])
        assert texts(state) == ["And now?", "A dot."]
        assert [len(prompt.attachments) for prompt in model.prompts] == [1, 1, 1]


@pytest.mark.parametrize("reveal", [[], ["tools", "reasoning"]])
async def test_reasoning_and_tool_parts_show_what_is_revealed(client, reveal):
    def find(order: int) -> dict:
        """Find an order."""
        return {"shelf": 3 // order}

    # The model gives two calls one id.
    calls = [ToolCall("c", "find", f'{{"order": {order}}}') for order in (1, 0)]
    model = ScriptedModel([[Thought("Hm."), "Looking.", calls[0]], calls[1], [Thought("So."), "3"]])
    async with chatting(client, Agent(model, tools=[find]), reveal=reveal) as server:
        state = await client.send("Where?")
        found, failed = tools(state)
        thoughts = [p["text"] for p in state.messages[-1]["parts"] if p["type"] == "reasoning"]
        shown = (
            thoughts,
            found["input"],
            found["output"],
            failed["errorText"] != "The tool failed.",
        )
        assert shown == (
            (["Hm.", "So."], {"order": 1}, {"shelf": 3}, True) if reveal else ([], {}, None, False)
        )
        assert (texts(state)[-1], state.toolCalls, state.posts) == ("Looking.3", [], 1)
        await assert_a_reload_shows_the_same(client, server)


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize("approved", [True, False])
async def test_the_user_approves_or_denies_a_call(client, approved, reloads):
    shop = Shop([["Sure.", Shop.REFUND], "Done."])
    async with chatting(client, shop.agent) as server:
        state = await client.send("Refund it")
        assert (state.status, state.finished, shop.refunds) == ("ready", "tool-calls", [])
        if reloads:
            await assert_a_reload_shows_the_same(client, server)
            state = await client.do("await chat.resumeStream()")
        (part,) = tools(state)
        assert (part["state"], part["input"]) == ("approval-requested", {"amount": 5})

        state = await client.approve(part, approved, reason="My choice.")
        assert tools(state)[0]["state"] == ("output-available" if approved else "output-denied")
        assert (texts(state), shop.refunds) == (["Refund it", "Sure.Done."], [5] * approved)
        assert ("My choice." in shop.model.prompts[-1].messages[-1].text) is not approved
        await assert_a_reload_shows_the_same(client, server)


async def test_the_stream_stays_open_while_the_host_decides(client):
    shop = Shop([Shop.REFUND, "Done."], by="host")
    async with chatting(client, shop.agent) as server:
        await client.do("chat.sendMessage({text: 'Refund it'}); await shows('tool-refund')")
        turn = await server.session("chat").turn(1)
        (call,) = await turn.pending()
        state = await client.do("")
        assert (state.status, tools(state)[0]["input"]) == ("streaming", {})
        await turn.approve(call.id)
        state = await client.do("await until(() => chat.status === 'ready')")
        assert (texts(state)[-1], shop.refunds, state.posts) == ("Done.", [5], 1)


async def test_a_new_message_in_place_of_a_decision_denies_the_call(client):
    shop = Shop([Shop.REFUND, "As you like."])
    async with chatting(client, shop.agent) as server:
        (part,) = tools(await client.send("Refund it"))
        assert texts(await client.send("No, wait"))[-1] == "As you like."
        assert tools(await client.load(server), 1)[0]["state"] == "output-error"
        assert (part["state"], shop.refunds) == ("approval-requested", [])


@pytest.mark.parametrize("fails", [False, True])
async def test_the_browser_runs_a_tool_that_it_declared_once(client, fails):
    gate = anyio.Event()
    model = ScriptedModel([ToolCall("c", "pick", '{"from": 1}'), ["Booked", gate, "."]])
    async with chatting(client, model, client_tools=True, body={"tools": PICK}) as server:
        state = await client.send("Book it")
        (call,) = state.toolCalls
        assert (call["toolName"], call["input"]) == ("pick", {"from": 1})
        result = (
            {"state": "output-error", "errorText": "Shut."} if fails else {"output": {"day": 2}}
        )
        answer = json.dumps({"tool": "pick", "toolCallId": call["toolCallId"], **result})
        await client.do(f"chat.addToolOutput({answer}); await shows('Booked')")
        told = model.prompts[-1].messages[-1]
        assert (told.text, told.is_error) == ("Shut." if fails else '{"day":2}', fails)

        await client.load(server)
        await client.do("chat.resumeStream(); await until(() => chat.status === 'streaming')")
        gate.set()
        state = await client.do("await until(() => chat.status === 'ready')")
        assert (texts(state)[-1], state.toolCalls, state.posts) == ("Booked.", [], 0)
        assert result.items() <= tools(state)[0].items()


async def test_the_browser_runs_a_tool_of_the_agent_after_a_reload(client):
    pick = Tool.from_schema("pick", "Ask for a day.", {"type": "object"})
    model = ScriptedModel([ToolCall("c", "pick", '{"from": 1}'), "Booked."])
    async with chatting(client, Agent(model, tools=[pick])) as server:
        await client.send("Book it")
        await client.load(server)
        (call,) = (await client.do("await chat.resumeStream()")).toolCalls
        state = await client.answer(call, output="Monday")
        assert (texts(state), call["input"]) == (["Book it", "Booked."], {"from": 1})
        assert model.prompts[-1].messages[-1].text == "Monday"


async def test_a_result_and_an_approval_of_one_round_each_take_one_request(client):
    shop = Shop([[ToolCall("p", "pick", "{}"), Shop.REFUND], "Done."])
    async with chatting(client, shop.agent, client_tools=True, body={"tools": PICK}):
        pick, refund = tools(await client.send("Go"))
        assert (await client.answer(pick, output="Monday")).status == "ready"
        state = await client.approve(refund)
        assert (texts(state)[-1], shop.refunds, state.posts) == ("Done.", [5], 3)
        assert len(state.toolCalls) == 1


async def test_a_reload_cancels_nothing_and_resumes_the_reply_once(client):
    gate = anyio.Event()
    async with chatting(client, ScriptedModel([["One ", gate, "two"]])) as server:
        await client.do("chat.sendMessage({text: 'Count'}); await shows('One ')")
        state = await client.load(server)
        assert state.messages[-1]["metadata"] == {"turn": 1, "status": "running"}
        await client.do("chat.resumeStream(); await until(() => chat.status === 'streaming')")
        gate.set()
        state = await client.do("await until(() => chat.status === 'ready')")
        assert texts(state) == ["Count", "One two"]
        assert (await server.http.get(f"{API}/chat/stream")).status_code == 204


async def test_a_reply_that_ends_between_the_history_and_the_resume_can_be_replayed(client):
    gate = anyio.Event()
    async with chatting(client, ScriptedModel([["One ", gate, "two"]])) as server:
        turn = await server.session("chat").start("Count")
        await client.load(server, ended=True)
        gate.set()
        await turn.result()
        assert texts(await client.do("await chat.resumeStream()")) == ["Count", "One two"]


async def test_stop_cancels_the_turn_and_keeps_its_text(client):
    async with chatting(client, ScriptedModel([["One ", anyio.Event()], "Again."])) as server:
        await client.do("chat.sendMessage({text: 'Count'}); await shows('One ')")
        assert (await server.http.post(f"{API}/chat/stop")).status_code == 204
        state = await client.do("await until(() => chat.status === 'ready')")
        assert (texts(state)[-1], state.finished) == ("One ", None)
        assert state.messages[-1]["metadata"]["status"] == "cancelled"
        await assert_a_reload_shows_the_same(client, server)
        assert texts(await client.do("await chat.regenerate()")) == ["Count", "Again."]


async def test_a_failed_turn_is_an_error_without_the_providers_words(client):
    model = ScriptedModel([["Half", ModelError("secret", kind="unavailable")], "Whole."])
    async with chatting(client, model) as server:
        state = await client.send("Hi")
        assert (state.status, state.error) == ("error", "The model is unavailable. Try again.")
        assert state.messages[-1]["metadata"]["status"] == "failed"
        await assert_a_reload_shows_the_same(client, server)
        assert texts(await client.do("await chat.regenerate()")) == ["Hi", "Whole."]


@pytest.mark.parametrize("action", ["regenerate()", "sendMessage({text: 'Uno', messageId})"])
async def test_a_reply_that_the_client_dropped_goes_on_until_it_is_replaced(client, action):
    async with chatting(client, ScriptedModel([["One ", anyio.Event()], "Again."])) as server:
        await client.do("chat.sendMessage({text: 'Count'}); await shows('One ')")
        await client.do("await chat.stop(); await until(() => chat.status === 'ready')")
        assert (await server.session("chat").turn(1)).status == "running"
        state = await client.do(f"const messageId = chat.messages[0].id; await chat.{action}")
        assert (state.status, texts(state)[1:]) == ("ready", ["Again."])
        await assert_a_reload_shows_the_same(client, server)


async def test_a_quota_fails_the_turn_that_uses_it_up_and_refuses_the_next(client):
    once_a_month = TenantLimit(user_quota=Quota(tokens=1, per="month"))
    shop = Shop([["Sure.", Shop.REFUND], "Never."])
    limits = Limits(shutdown_grace=0, default_tenant=once_a_month)
    async with chatting(client, shop.agent, limits=limits) as server:
        state = await client.approve(*tools(await client.send("Refund it")))
        assert (state.status, "quota" in state.error, shop.refunds) == ("error", True, [5])
        assert state.messages[-1]["metadata"]["status"] == "failed"
        await assert_a_reload_shows_the_same(client, server)

        stored = client.state.messages
        edit = json.dumps({"text": "Uno", "messageId": stored[0]["id"]})
        for action in ("sendMessage({text: 'More'})", "regenerate()", f"sendMessage({edit})"):
            state = await client.do(f"await chat.{action}")
            assert (state.status, state.posts) == ("error", 1)
            assert json.loads(state.error)["error"]["code"] == "quota_exceeded"
            assert (await client.load(server)).messages == stored


async def test_a_reply_that_is_written_again_appears_once(client):
    storage, gate = FlakyStorage(), anyio.Event()
    storage.fail = once(End)
    model = ScriptedModel([["Lost.", gate], "Kept."])
    async with chatting(client, model, storage=storage, resume=True, ended=True):
        await client.do("chat.sendMessage({text: 'Hi'}); await shows('Lost.')")
        gate.set()
        state = await client.do("await until(() => chat.status !== 'streaming')")
        if client.version == 6:
            assert (state.status, state.messages[-1]["metadata"]["status"]) == ("error", "running")
            state = await client.do("await chat.resumeStream()")
        assert (state.status, texts(state)) == ("ready", ["Hi", "Kept."])


async def test_a_stream_that_a_shutdown_cuts_is_an_error(client):
    async with chatting(client, Shop([Shop.REFUND], by="host").agent) as server:
        await client.do("chat.sendMessage({text: 'Refund it'}); await shows('tool-refund')")
        await (await server.session("chat").turn(1)).pending()
        server.chat.begin_shutdown()
        state = await client.do("await until(() => chat.status !== 'streaming')")
        assert (state.status, state.messages[-1]["metadata"]["status"]) == ("error", "running")


@pytest.mark.parametrize(
    "text", ['{"__proto__": 1}', '{"constructor": {"prototype": 1}}', "[1e999]"]
)
async def test_a_result_that_the_client_could_not_parse_comes_as_text(client, text):
    tool = Tool(lambda: text, name="fetch", description="Fetch.")
    agent = Agent(ScriptedModel([ToolCall("c", "fetch", "{}"), "Done."]), tools=[tool])
    async with chatting(client, agent, reveal=["tools"]):
        state = await client.send("Go")
        assert (state.status, tools(state)[0]["output"]) == ("ready", text)
