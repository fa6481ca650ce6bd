"""What a host chooses: the routes, and the options of a turn."""

import pytest
from fastapi import Request

from runtime import Agent, Approval, InvalidInputError, Tool, ToolContext
from runtime.testing import ScriptedModel, ToolCall
from tests.server.kit import CHAT, COMPLETIONS, GATEWAY, asking, make_app, serving

pytestmark = pytest.mark.anyio


def plan(ctx: ToolContext) -> str:
    """Tell the user's plan."""
    return ctx.context


async def options(request: Request):
    context = request.headers.get("plan", "gold")
    return {"context": context, "instructions": "Be brief.", "metadata": {"via": "web"}}


def test_only_the_chosen_routes_are_mounted():
    app, _ = make_app(ScriptedModel(), routes=["gateway"])
    assert set(app.openapi()["paths"]) == {GATEWAY, "/health", "/ready"}


@pytest.mark.parametrize(
    "bad", [{"routes": "openai"}, {"routes": ["x"]}, {"options": {}}, {"client_tools": 1}]
)
def test_a_bad_choice_is_refused_by_name(bad):
    with pytest.raises(InvalidInputError, match=next(iter(bad))):
        make_app(ScriptedModel(), **bad)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (f"{CHAT}/turns", {"text": "Hi"}),
        (GATEWAY, {"query": "Hi", "session_id": "chat"}),
        (COMPLETIONS, asking()),
    ],
)
async def test_a_turn_gets_the_hosts_options(path, body):
    model = ScriptedModel([ToolCall("c", "plan", "{}"), "Done."])
    async with serving(Agent(model, tools=[plan]), options=options) as server:
        await server.http.post(path, json=body, headers={"X-Conversation-Id": "chat"})
        await (await server.session("chat").turn(1)).result()
        question, _, result, _ = await server.session("chat").history()
        assert (question.metadata, result.text) == ({"via": "web"}, "gold")
        assert "Be brief." in model.prompts[0].messages[0].text


async def test_a_decision_brings_the_context_of_its_own_request():
    model = ScriptedModel([ToolCall("c", "plan", "{}"), "Done."])
    agent = Agent(model, tools=[Tool(plan, approval=Approval(by="user"))])
    async with serving(agent, options=options) as server:
        await server.http.post(f"{CHAT}/turns", json={"text": "Hi"})
        turn = await server.session("chat").turn(1)
        (call,) = await turn.pending()
        path = f"{CHAT}/turns/1/approve"
        await server.http.post(path, json={"id": call.id}, headers={"plan": "silver"})
        await turn.result()
        assert (await server.session("chat").history())[2].text == "silver"


async def test_a_bad_result_of_the_dependency_is_the_servers_fault(caplog):
    async with serving(ScriptedModel(), options=lambda: {"agent": None}) as server:
        assert (await server.http.post(f"{CHAT}/turns", json={"text": "Hi"})).status_code == 500
        assert "The options dependency must return" in caplog.text
        assert (await server.http.get(f"{CHAT}/messages")).json()["messages"] == []
