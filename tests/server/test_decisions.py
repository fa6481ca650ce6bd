"""Approval and tools that the client runs, over HTTP."""

from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta

import anyio
import pytest

from runtime import Agent, Approval, InvalidInputError, Tool
from runtime.server import Metrics, operator_router
from runtime.testing import ScriptedModel
from tests.kit import call, statuses
from tests.server.kit import (
    CHAT,
    COMPLETIONS,
    GATEWAY,
    asking,
    bearer,
    connection,
    parse_events,
    read_until,
    serving,
    text_of,
)
from tests.server.test_metrics import scrape

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])]

TURN = f"{CHAT}/turns/1"
STORED = {"X-Conversation-Id": "chat"}
WAITING = "/api/v1/operator/waiting"


class Shop:
    """Its model calls the tools that a question names, and then repeats the last result."""

    def __init__(self, preface=(), **approval):
        self.refunds, self._preface = [], preface
        tools = [
            Tool(self.refund, approval=Approval(by="user", **approval)),
            Tool(self.payout, approval=True),
            Tool.from_schema("pick", "Ask.", {"type": "object"}),
        ]
        self.agent = Agent(ScriptedModel(self._script), tools=tools)

    def _script(self, prompt):
        last = prompt.messages[-1]
        if last.role == "tool" or last.text == "Hi":
            return ["Said: ", last.text]
        return [*self._preface, *(call(name, name, amount=40) for name in last.text.split())]

    async def refund(self, amount: int) -> str:
        self.refunds.append(amount)
        return "refunded"

    async def payout(self, amount: int) -> str:
        return await self.refund(amount)


class Outcomes:
    def __init__(self):
        self.seen, self._changed = [], anyio.Event()

    def __call__(self, operation):
        return nullcontext(self)

    def first_text(self):
        pass

    def end(self, outcome):
        self.seen.append(outcome)
        self._changed.set()

    async def statuses(self, count):
        while len(self.seen) < count:
            self._changed = anyio.Event()
            await self._changed.wait()
        return [each.status for each in self.seen]


@asynccontextmanager
async def operated(agent, observers=(), **options):
    metrics = Metrics()
    async with serving(agent, observers=[metrics, *observers], **options) as server:
        server.app.include_router(operator_router(server.chat, metrics, operator=lambda: True))
        yield server


async def wait(server, text):
    """Start a turn, and return its pending calls as the user sees them."""
    await server.http.post(f"{CHAT}/turns", json={"text": text})
    await (await server.session("chat").turn(1)).pending()
    return (await server.http.get(TURN)).json()["pending"]


async def decide(server, verb, pending, key="ann", **fields):
    body = {"id": pending["id"], **fields}
    return await server.http.post(f"{TURN}/{verb}", json=body, headers=bearer(key))


async def events(server):
    return parse_events((await server.http.get(f"{TURN}/events")).text)


async def test_a_refund_that_is_approved_after_a_restart_runs_once(sqlite):
    shop = Shop()
    async with serving(shop.agent, storage=sqlite) as server:
        (pending,) = await wait(server, "refund")
    async with serving(shop.agent, storage=sqlite) as server:
        assert shop.refunds == []
        assert [(await decide(server, "approve", pending)).status_code for _ in "12"] == [200, 200]
        seen = await events(server)
        assert (await decide(server, "deny", pending)).status_code == 409
    names = [each.name for each in seen if each.name != "text"]
    assert names == ["tool_call", "waiting", "decision", "tool_result", "end"]
    assert seen[1].data["calls"] == [pending]
    assert (seen[2].data["id"], seen[2].data["decision"]) == (pending["id"], "approved")
    assert (text_of(seen), shop.refunds) == ("Said: refunded", [40])


async def test_of_opposite_decisions_on_two_servers_one_wins(sqlite):
    shop, answers = Shop(), {}

    async def send(server, verb):
        answers[(await decide(server, verb, pending)).status_code] = verb

    async with (
        serving(shop.agent, storage=sqlite) as first,
        serving(shop.agent, storage=sqlite) as second,
    ):
        (pending,) = await wait(first, "refund")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(send, first, "approve")
            tasks.start_soon(send, second, "deny")
        assert (await events(first))[-1].data["status"] == "completed"
    assert answers.keys() == {200, 409}
    assert shop.refunds == ([40] if answers[200] == "approve" else [])


async def test_a_user_cannot_decide_the_hosts_call_or_another_users():
    shop = Shop()
    async with serving(shop.agent) as server:
        own, hosts, _ = before = await wait(server, "refund payout pick")
        for verb, fields in (("approve", {}), ("deny", {}), ("answer", {"result": "paid"})):
            refused = await decide(server, verb, hosts, **fields)
            assert (refused.status_code, refused.json()["error"]["code"]) == (403, "forbidden")
            for key in ("bob", "eve"):
                assert (await decide(server, verb, own, key, **fields)).status_code == 404
        assert (await decide(server, "answer", own, result="paid")).status_code == 400
        assert (await decide(server, "approve", {"id": own["call_id"]})).status_code == 404
        assert (await server.http.get(TURN)).json()["pending"] == before
    assert shop.refunds == []


@pytest.mark.parametrize("reveal", [[], ["tools"]])
async def test_a_user_always_sees_the_arguments_of_a_call_that_is_theirs(reveal):
    async with serving(Shop().agent, reveal=reveal) as server:
        pending = await wait(server, "refund payout pick")
        await server.http.post(f"{TURN}/cancel")
        (waiting,) = (each for each in await events(server) if each.name == "waiting")
    shown = '{"amount": 40}'
    assert [each["arguments"] for each in pending] == [shown, shown if reveal else None, shown]
    assert waiting.data["calls"] == pending


async def test_a_denial_and_a_clients_answer_reach_the_model():
    shop = Shop()
    async with serving(shop.agent, reveal=["tools"]) as server:
        refund, pick = await wait(server, "refund pick")
        assert (await decide(server, "deny", refund, reason="No.")).json()["pending"] == [pick]
        assert "pending" not in (await decide(server, "answer", pick, result={"day": 1})).json()
        seen = await events(server)
    denied, answered = (each.data for each in seen if each.name == "tool_result")
    assert (denied["is_error"], denied["text"][-3:], answered["is_error"]) == (True, "No.", False)
    assert (text_of(seen), shop.refunds) == ('Said: {"day":1}', [])


@pytest.mark.parametrize(
    ("method", "path", "status"), [("POST", f"{TURN}/cancel", 409), ("DELETE", CHAT, 404)]
)
async def test_a_cancelled_or_deleted_call_cannot_be_approved(method, path, status):
    shop = Shop()
    async with serving(shop.agent) as server:
        (pending,) = await wait(server, "refund")
        await server.http.request(method, path)
        assert (await decide(server, "approve", pending)).status_code == status
    assert shop.refunds == []


@pytest.mark.slow
async def test_an_expired_call_cannot_be_approved_and_is_counted():
    shop = Shop(expires=timedelta(milliseconds=1))
    async with operated(shop.agent) as server:
        await server.http.post(f"{CHAT}/turns", json={"text": "refund"})
        *_, waiting, end = await events(server)
        assert (await decide(server, "approve", waiting.data["calls"][0])).status_code == 409
        assert await scrape(server.http, "turns_expired_total") == {(): 1}
    assert (end.data["status"], shop.refunds) == ("cancelled", [])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, asking("refund")),
        (COMPLETIONS, asking("refund", stream=True)),
        (GATEWAY, {"query": "refund", "session_id": "chat"}),
    ],
)
async def test_a_stock_client_is_told_of_a_wait_and_gets_the_reply_by_repeating(path, body):
    shop, headers = Shop(), {**STORED, "Idempotency-Key": "r1"}
    async with serving(shop.agent) as server:
        told = await server.http.post(path, json=body, headers=headers)
        assert (told.status_code, told.json()["error"]["code"]) == (409, "waiting")
        assert (told.headers["X-Turn-Number"], told.headers["X-Should-Retry"]) == ("1", "false")
        await decide(server, "approve", (await server.http.get(TURN)).json()["pending"][0])
        assert "refunded" in (await server.http.post(path, json=body, headers=headers)).text
    assert shop.refunds == [40]


async def test_a_stream_that_has_begun_ends_in_an_error_when_its_turn_waits():
    async with serving(Shop(["One moment."]).agent) as server:
        told = await server.http.post(
            COMPLETIONS, json=asking("refund", stream=True), headers=STORED
        )
        assert await statuses(server.session("chat")) == ["waiting"]
    assert ('"code":"waiting"' in told.text, "[DONE]" in told.text) == (True, False)


async def test_a_stock_client_that_queues_behind_a_wait_is_told_and_its_turn_is_kept():
    async with serving(Shop().agent) as server:
        (pending,) = await wait(server, "refund")
        told = await server.http.post(COMPLETIONS, json=asking(), headers=STORED)
        assert (told.status_code, told.headers["X-Turn-Number"]) == (409, "2")
        await decide(server, "approve", pending)
        assert (await (await server.session("chat").turn(2)).result()).text == "Said: Hi"


async def test_sampling_options_are_tuned_again_by_the_server_that_carries_the_turn_on(sqlite):
    def lenient(agent, sampling):
        if "seed" in sampling:
            raise InvalidInputError("Leave out seed.")
        return agent

    def telling(agent, sampling):
        return replace(agent, model=ScriptedModel([repr(sampling)]))

    async with serving(Shop().agent, storage=sqlite, tune=lenient) as server:
        refused = await server.http.post(COMPLETIONS, json=asking(seed=1), headers=STORED)
        assert (refused.status_code, await server.session("chat").history()) == (400, [])
        await server.http.post(COMPLETIONS, json=asking("refund", top_p=0.5), headers=STORED)
    async with serving(Shop().agent, storage=sqlite, tune=telling) as server:
        await decide(server, "approve", (await server.http.get(TURN)).json()["pending"][0])
        assert text_of(await events(server)) == "{'top_p': 0.5}"


async def test_observers_let_go_of_a_waiting_turn_and_hear_of_its_reply_once():
    outcomes = Outcomes()
    async with operated(Shop().agent, [outcomes], resume=True) as server:
        (pending,) = await wait(server, "refund")
        await server.http.post(f"{CHAT}/turns", json={"text": "Hi"})
        assert await outcomes.statuses(2) == ["waiting", "queued"]
        for _ in "12":
            await decide(server, "approve", pending)
        await outcomes.statuses(4)
        assert await scrape(server.http, "errors_total") == {}
        assert await scrape(server.http, "turns_waited_total") == {(): 1}
    replies = [(each.turn, each.reply.text) for each in outcomes.seen[2:]]
    assert replies == [(1, "Said: refunded"), (2, "Said: Hi")]


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("number", [1, 2])
async def test_a_stream_that_a_wait_holds_up_closes_at_shutdown_with_no_end(resume, number):
    async with serving(Shop().agent, resume=resume) as server:
        await wait(server, "refund")
        await server.http.post(f"{CHAT}/turns", json={"text": "Hi"})
        async with connection(server, "GET", f"{CHAT}/turns/{number}/events") as stream:
            await read_until(stream, "HTTP/1.1 200")
            server.chat.begin_shutdown()
            with anyio.fail_after(5):
                assert "event: end" not in await read_until(stream, "0\r\n\r\n")
        assert await statuses(server.session("chat")) == ["waiting", "queued"]


async def test_the_operator_pages_through_one_tenants_waiting_turns():
    async with operated(Shop().agent) as server:
        mine = [("ann", "a"), ("ann", "订单/1"), ("bob", "a")]
        for tenant, user, name in [*(("acme", *each) for each in mine), ("rival", "ann", "a")]:
            await (
                await server.chat.runtime.scope(tenant, user).session(name).start("payout")
            ).pending()

        async def page(**params):
            return (await server.http.get(WAITING, params={"tenant": "acme", **params})).json()

        first = await page(limit=2)
        second = await page(limit=2, after=first["next_after"])
        turns = first["turns"] + second["turns"]
        assert [(each["user"], each["conversation"]) for each in turns] == mine
        assert (second["next_after"], turns[0]["pending"][0]["name"]) == (None, "payout")
        assert (await page(user="bob"))["turns"] == turns[2:]
        for after in ("?", "é", "WzEsMiwzXQ=="):
            assert (await page(after=after))["error"]["param"] == "after"
