"""The tools of real MCP servers are tools like any other."""

import json
import logging
import re
import subprocess
import sys

import anyio
import mcp_types as types
import pytest

from runtime import Agent, Handler, InvalidInputError, Limits, McpServer, Tool, open_runtime
from runtime.agent.mcp.results import parts_of
from runtime.agent.mcp.toolbox import NOT_REACHED
from runtime.memory.cleaning import UNKNOWN_OUTCOME
from runtime.sessions import preview
from runtime.storage.in_memory import MemoryStorage
from tests.agent.mcp.kit import TIME, agent_with, bearer, say
from tests.kit import session

pytestmark = pytest.mark.anyio

ERAS = {"/mcp": "2026-07-28", "/old": "2025-11-25"}
URL = "http://127.0.0.1:1/mcp"


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio", ("asyncio", {"use_uvloop": True}), "trio"])
async def test_one_agent_uses_published_servers_of_both_eras(everything):
    agent = agent_with(McpServer(TIME, name="time"), McpServer(everything, max_result_chars=100))
    async with open_runtime(agent, storage="memory://") as rt:
        now = await say(rt, 'time__get_current_time {"timezone": "Asia/Tokyo"}')
        assert json.loads(now)["datetime"].endswith("+09:00")
        assert "5" in await say(rt, 'mcp2__get-sum {"a": 2, "b": "3"}')
        long = await say(rt, f'mcp2__echo {{"message": "{"x" * 200}"}}')
        assert long.endswith("characters were cut off.]")

        await say(rt, "mcp2__get-sum")
        assert (await session(rt).history())[-2].is_error
        await say(rt, "mcp2__get-tiny-image")
        [image] = (await session(rt).history())[-2].attachments
        assert (await session(rt).attachment(image.id)).data.startswith(b"\x89PNG")
        assert image.id in agent.model.prompts[-1].attachments


@pytest.mark.parametrize("path", ERAS)
async def test_twenty_users_at_once_each_reach_the_server_as_themselves(desk, path):
    async def headers(key):
        return bearer(key)

    async def ask(user):
        for _ in range(2):
            assert (
                await say(rt, "whoami", user=user) == f"Bearer SECRET-acme-{user} in {ERAS[path]}"
            )

    def factory(key):
        return agent_with(McpServer(desk + path, headers=headers))

    async with open_runtime(factory, storage="memory://") as rt:
        before = rt.actors.statistics().running
        async with anyio.create_task_group() as tasks:
            for number in range(20):
                tasks.start_soon(ask, f"user{number}")
        assert rt.actors.statistics().running == before + 20


async def test_every_page_is_offered_in_order_under_safe_and_distinct_names(desk):
    agent = agent_with(Tool(lambda: "ours", name="pid"), McpServer(f"{desk}/mcp"))
    async with open_runtime(agent, storage="memory://") as rt:
        names = (await say(rt, "list")).split()
        assert len(set(names)) == 11
        assert all(re.fullmatch(r"[\w-]{1,64}", name) for name in names)
        assert names[3:7] == ["await_hang", "count", "grow", "hang"]
        assert [await say(rt, name) for name in names[:3]] == ["ours", "a.b", "a/b"]
        assert (await say(rt, names[7])).isdigit()
        assert await say(rt, names[-1]) == "x" * 70


async def test_the_host_chooses_the_tools_and_hears_of_a_misspelt_name(desk, caplog):
    misspelt = f"whoareyou{id(caplog)}"
    agent = agent_with(
        McpServer(f"{desk}/mcp", name="a", tools=["pid", misspelt]),
        McpServer(f"{desk}/mcp", name="b", tools=lambda name: name.startswith("wh")),
    )
    async with open_runtime(agent, storage="memory://") as rt:
        assert await say(rt, "list") == "a__pid b__whoami"
        assert "no such tool" in await say(rt, "a__whoami")
    assert caplog.text.count(misspelt) == 1


@pytest.mark.parametrize("path", ERAS)
async def test_a_list_that_changes_is_fetched_again(desk, path, anyio_backend_name):
    agent = agent_with(McpServer(desk + path, headers={"Authorization": anyio_backend_name + path}))
    async with open_runtime(agent, storage="memory://") as rt:
        assert "added" not in await say(rt, "list")
        await say(rt, "grow")
        with anyio.fail_after(20):  # The notice travels apart from the result.
            while "added" not in await say(rt, "list"):
                pass
        assert await say(rt, "added") == "added"


async def test_a_preview_counts_the_tools_that_a_turn_would_offer(desk, monkeypatch):
    frames, frame_of = [], preview.frame_of
    monkeypatch.setattr(preview, "frame_of", lambda *a: frames.append(frame_of(*a)) or frames[-1])
    agent = agent_with(McpServer(f"{desk}/mcp"))
    async with open_runtime(agent, storage="memory://") as rt:
        await session(rt).preview("list")
        assert await say(rt, "list") == " ".join(tool.name for tool in frames[0].tools) != ""


async def test_a_call_that_is_approved_after_a_restart_runs_once(desk, sqlite):
    headers = {"Authorization": sqlite}
    agent = agent_with(
        McpServer(f"{desk}/mcp", headers=headers, approval={"*": True, "pid": False})
    )
    async with open_runtime(agent, storage=sqlite) as rt:
        assert (await say(rt, "pid")).isdigit()
        [pending] = await (await session(rt).start("count")).pending()
    async with open_runtime(agent, storage=sqlite) as rt:
        turn = await session(rt).turn(2)
        await turn.approve(pending.id)
        assert (await turn.result()).text == "1"


async def test_an_approved_call_never_goes_to_another_server_when_its_own_is_down(
    desk, own_desk, sqlite
):
    def agent(first):
        return agent_with(McpServer(f"{first}/mcp", approval=True), McpServer(f"{desk}/mcp"))

    async with open_runtime(agent(desk), storage=sqlite) as rt:
        [pending] = await (await session(rt).start("mcp1__count")).pending()
    async with open_runtime(agent(own_desk.url), storage=sqlite) as rt:
        turn = await session(rt).turn(1)
        await turn.approve(pending.id)
        assert (await turn.result()).text == NOT_REACHED


@pytest.mark.parametrize("repeatable", [False, True])
async def test_a_resumed_turn_repeats_a_call_only_if_that_is_safe(desk, repeatable):
    storage, names = MemoryStorage(), ["hang"] * repeatable
    agent = agent_with(McpServer(f"{desk}/mcp", repeatable=names))
    limits = Limits(shutdown_grace=0)
    async with open_runtime(agent, storage=storage, resume=True, limits=limits) as rt:
        await session(rt).start("hang")
        await say(rt, "await_hang", name="other")
    agent = agent_with(McpServer(f"{desk}/mcp", repeatable=names, timeout=0.5))
    async with open_runtime(agent, storage=storage, resume=True) as rt:
        reply = await (await session(rt).turn(1)).result()
        assert ("timed out" in reply.text) == repeatable
        if repeatable:
            assert await say(rt, "await_hang") == "await_hang"
        else:
            assert reply.text == UNKNOWN_OUTCOME


async def test_no_credential_reaches_a_log_or_storage(desk, own_desk, tmp_path, sqlite, caplog):
    def broken(key):
        raise KeyError("SECRET-in-error")

    caplog.set_level(logging.DEBUG)
    servers = [
        McpServer(f"{desk}/keyed?key=SECRET-in-query", name="query"),
        McpServer(f"{desk}/old", name="header", headers=bearer),
        McpServer(f"{desk}/mcp", name="wrong", headers={"Authorization": "wrong SECRET"}),
        McpServer(f"{desk}/mcp", name="broken", headers=broken),
        McpServer(f"{desk}/mcp", name="bad", headers=lambda key: {"A": "SECRET\r\nB: c"}),
        McpServer(own_desk.url.replace("//", "//ann:SECRET@") + "/SECRET"),
        McpServer([str(tmp_path / "missing"), "--key=SECRET"], env={"KEY": "SECRET"}),
    ]
    async with open_runtime(agent_with(*servers), storage=sqlite) as rt:
        assert (await say(rt, "query__pid")).isdigit()
        caplog.set_level(logging.INFO)  # Below this the SDK logs what servers send, as it is.
        assert await say(rt, "header__refuse") == "[hidden] in 2025-11-25"
    assert "SECRET" not in caplog.text + repr(servers)
    assert not any(b"SECRET" in file.read_bytes() for file in tmp_path.glob("chats.db*"))
    for cause in ("HTTP 401", "KeyError", "value of A", "ConnectError", "No such file"):
        assert cause in caplog.text


def test_a_file_that_no_model_takes_costs_only_itself():
    def read(*content, **more):
        return parts_of(types.CallToolResult.model_validate({"content": content, **more}))

    text, attachments = read(
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        {"type": "image", "data": "A", "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "a:b", "text": "Hello"}},
        {"type": "resource", "resource": {"uri": "a:c", "blob": "SGk=", "mimeType": "text/plain"}},
        {"type": "resource_link", "uri": "a:d", "name": "D"},
    )
    audio, image, *rest = text.splitlines()
    assert ("audio/wav was left out" in audio, "damaged" in image, attachments) == (True, True, [])
    assert rest == ["[a:b]", "Hello", "Hi", "[Link to D: a:d]"]
    assert read(structuredContent={"a": "é"}) == ('{"a": "é"}', [])
    assert read({"type": "text", "text": "a is 1"}, structuredContent={"a": 1}) == ("a is 1", [])


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("mcp-server-time --key SECRET", {}, "list of a program"),
        ("ws://127.0.0.1/SECRET", {}, "http or https"),
        ("http://127.0.0.1:SECRET", {}, "http or https"),
        ([], {}, "list of a program"),
        (["a"], {"headers": {}}, "takes env"),
        (["a"], {"env": {"PORT": 1}}, "value of PORT"),
        (URL, {"env": {}}, "takes headers"),
        (URL, {"headers": "Bearer SECRET"}, "must be a mapping"),
        (URL, {"headers": {"Authorization": "SECRET\n"}}, "value of Authorization"),
        (URL, {"headers": {"Authorization: SECRET": ""}}, "name in headers"),
        (URL, {"name": "a__b"}, "name must"),
        (URL, {"tools": "search"}, "list of the names"),
        (URL, {"approval": ["refund"]}, "approval must"),
        (URL, {"share": "none"}, "share must"),
        (URL, {"timeout": 0}, "timeout must"),
    ],
)
def test_a_wrong_option_is_named_and_no_credential_is_quoted(target, options, message):
    with pytest.raises(InvalidInputError, match=message) as raised:
        McpServer(target, **options)
    assert "SECRET" not in str(raised.value)


def test_servers_are_values_and_one_agent_cannot_name_two_alike():
    one, two = (McpServer(URL, name="a", headers={"A": "b"}, tools=["c"]) for _ in range(2))
    assert len({one, two}) == 1
    with pytest.raises(InvalidInputError, match="Two MCP servers are named 'a'"):
        Agent(agent_with().model, tools=[one, two])


@pytest.mark.slow
def test_without_the_extra_the_name_imports_and_using_it_says_what_to_install():
    code = "import sys; sys.modules['mcp'] = None; from runtime import McpServer; McpServer(['a'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "InvalidInputError: McpServer needs the extra `mcp`" in done.stderr


async def test_a_handler_takes_servers_too(desk):
    model = agent_with().model

    async def body(turn):
        while calls := (await turn.ask(model)).message.tool_calls:
            await turn.begin_round(calls)
            await turn.run_tools()

    handler = Handler(body, tools=[McpServer(f"{desk}/mcp", headers=bearer)])
    async with open_runtime(handler, storage="memory://") as rt:
        assert "acme-u1" in await say(rt, "whoami")
