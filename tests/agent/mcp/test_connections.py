"""Connections to MCP servers are shared, bounded and replaced, and end with their runtime."""

import os
import signal
import sys

import anyio
import psutil
import pytest

from runtime import Limits, McpServer, open_runtime
from runtime.agent.mcp.toolbox import NOT_REACHED
from tests.agent.mcp.kit import DESK, agent_with, bearer, say
from tests.kit import session

pytestmark = pytest.mark.anyio

SILENT = [sys.executable, "-c", "import sys; sys.stdin.read()"]


async def until(is_so):
    """For what happens in another process, or when nobody is told."""
    with anyio.fail_after(30):
        while not is_so():  # noqa: ASYNC110
            await anyio.sleep(0.01)


def connections(rt):
    """The labels of the connections that are actors now."""
    names = (runner.ref.name for runner in rt.actors._runners)
    return sorted(name[4:] for name in names if name.startswith("mcp "))


async def hanging(rt, tenant="acme", user="u1"):
    """Start a turn, and return it once its call has reached the server."""
    turn = await session(rt, "hung", tenant, user).start("hang")
    assert await say(rt, "await_hang", tenant, user) == "await_hang"
    return turn


@pytest.mark.slow
async def test_a_program_that_is_killed_costs_its_own_call_and_is_started_again():
    def factory(key):
        return agent_with(McpServer(DESK, env=lambda key: {"KEY": key.tenant}))

    async with open_runtime(factory, storage="memory://") as rt:
        first = int(await say(rt, "pid"))
        assert int(await say(rt, "pid", user="u2")) == first
        turn = await hanging(rt)
        os.kill(first, signal.SIGKILL)
        assert "may or may not have taken effect" in (await turn.result()).text

        assert await say(rt, "whoami") == "acme in 2026-07-28"
        os.kill(int(await say(rt, "pid")), signal.SIGKILL)
        await until(lambda: not connections(rt))
        last = int(await say(rt, "pid"))
    assert not psutil.pid_exists(last)


@pytest.mark.slow
async def test_a_call_that_waited_its_turn_on_a_connection_that_died_is_sent_on_the_next(
    monkeypatch,
):
    monkeypatch.setattr("runtime.agent.mcp.connection._MAX_CALLS_OF_TENANT", 1)
    async with open_runtime(agent_with(McpServer(DESK)), storage="memory://") as rt:
        pid = int(await say(rt, "pid"))
        await session(rt, "hung").start("hang")
        await say(rt, "await_hang", "other")
        waiting = await session(rt).start("count")
        [connection] = rt._services.mcp._local._loans
        await until(lambda: connection._calls._waiting)
        os.kill(pid, signal.SIGKILL)
        assert (await waiting.result()).text == "1"


@pytest.mark.slow
async def test_http_servers_of_both_eras_survive_a_kill_an_outage_and_a_restart(own_desk):
    def factory(key):
        return agent_with(McpServer(f"{own_desk.url}/{key.tenant}"))

    eras = "mcp", "old"
    async with open_runtime(factory, storage="memory://") as rt:
        with own_desk.running():
            turns = [await hanging(rt, era) for era in eras]
        for era, turn in zip(eras, turns, strict=True):
            assert "may or may not have taken effect" in (await turn.result()).text
            assert await say(rt, "list", era) == "none"
        with own_desk.running(), anyio.fail_after(60):
            for era in eras:
                while await say(rt, "pid", era) == NOT_REACHED:
                    pass
        # The next call finds that its session is gone, and is sent again on a new one.
        with own_desk.running() as process:
            assert await say(rt, "pid", "old") == str(process.pid)


@pytest.mark.slow
async def test_a_server_that_freezes_is_found_out_and_reconnected(own_desk, caplog):
    def factory(key):
        hasty = {"timeout": 0.1, "connect_timeout": 2, "name": "hasty"}
        return agent_with(McpServer(f"{own_desk.url}/mcp", **hasty if key.user == "hasty" else {}))

    async with open_runtime(factory, storage="memory://") as rt:
        with own_desk.running() as process:
            for user in ("patient", "hasty"):
                assert "pid" in await say(rt, "list", user=user)
            process.send_signal(signal.SIGSTOP)
            assert "timed out" in await say(rt, "hasty__pid", user="hasty")
            await until(lambda: "hasty" not in connections(rt))
            assert "hasty failed: It did not answer within 2 s." in caplog.text
            process.send_signal(signal.SIGCONT)
            assert "pid" in await say(rt, "list", user="hasty")


async def test_turns_go_on_without_a_server_that_never_answers_and_wait_for_it_once(desk, caplog):
    silent = McpServer(SILENT, name="silent", connect_timeout=1)
    agent = agent_with(silent, McpServer(f"{desk}/mcp", name="desk", tools=["pid"]))
    async with open_runtime(agent, storage="memory://") as rt:
        assert await say(rt, "list") == "desk__pid"
        assert "silent failed: It did not answer within 1 s." in caplog.text
        await until(lambda: connections(rt) == ["desk"])
        # A turn that waited for the next attempt would end only after that had failed.
        while connections(rt) == ["desk"]:
            assert await say(rt, "list") == "desk__pid"
        assert caplog.text.count("silent failed") == 1


async def test_a_slow_tool_costs_its_own_call_only(desk):
    def factory(key):
        return agent_with(McpServer(f"{desk}/old", timeout=0.5 if key.user == "hasty" else 60))

    async with open_runtime(factory, storage="memory://") as rt:
        await say(rt, "list")
        before = set(rt.actors._runners)
        assert "timed out after 0.5 s" in await say(rt, "hang", user="hasty")
        assert await say(rt, "await_hang") == "await_hang"
        assert set(rt.actors._runners) == before


@pytest.mark.parametrize(
    ("share", "count"), [("all", 1), ("tenant", 2), ("user", 3), ("session", 4)]
)
async def test_sessions_share_a_connection_as_widely_as_the_host_allows(desk, share, count):
    agent = agent_with(McpServer(f"{desk}/mcp", share=share))
    async with open_runtime(agent, storage="memory://") as rt:
        for key in ("a", "u", "1"), ("a", "u", "2"), ("a", "v", "1"), ("b", "u", "1"):
            await say(rt, "pid", *key)
        assert len(connections(rt)) == count


async def test_an_idle_connection_is_closed_and_opened_again(desk):
    agent = agent_with(McpServer(f"{desk}/old", idle_timeout=0.05))
    async with open_runtime(agent, storage="memory://") as rt:
        first = await say(rt, "pid")
        await until(lambda: not connections(rt))
        assert await say(rt, "pid") == first


async def test_more_users_than_connections_take_turns(desk):
    agent, peaks = agent_with(McpServer(f"{desk}/mcp", headers=bearer, connect_timeout=60)), []

    async def ask(user):
        assert f"-{user} " in await say(rt, "whoami", user=user)
        peaks.append(len(connections(rt)))

    limits = Limits(max_mcp_connections=4)
    async with (
        open_runtime(agent, storage="memory://", limits=limits) as rt,
        anyio.create_task_group() as tasks,
    ):
        for number in range(8):
            tasks.start_soon(ask, f"user{number}")
    assert (len(peaks), max(peaks)) == (8, 2)


async def test_a_tenant_whose_calls_hang_leaves_connections_for_another(desk, caplog):
    def factory(key):
        patience = 0.2 if key.user == "late" else 60
        url = f"{desk}/mcp"
        return agent_with(McpServer(url, headers=bearer, connect_timeout=patience))

    limits = Limits(max_mcp_connections=4, shutdown_grace=0)
    async with open_runtime(factory, storage="memory://", limits=limits) as rt:
        for user in ("u1", "u2"):
            await hanging(rt, "loud", user)
        assert "SECRET-quiet" in await say(rt, "whoami", "quiet")
        assert await say(rt, "list", "loud", "late") == "none"
        assert "Raise Limits.max_mcp_connections" in caplog.text
        assert len(connections(rt)) == 3


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_program_that_is_still_starting_ends_with_the_runtime(is_cancelled):
    def programs():
        return set(psutil.Process().children()) - before

    before, limits = set(psutil.Process().children()), Limits(shutdown_grace=0)
    agent = agent_with(McpServer(SILENT))
    with anyio.CancelScope() as scope:
        async with open_runtime(agent, storage="memory://", limits=limits) as rt:
            await session(rt).start("list")
            await until(programs)
            if is_cancelled:
                scope.cancel()
                await anyio.sleep_forever()
    assert not programs()
