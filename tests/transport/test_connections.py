import asyncio
import base64
import gc
import logging
import shutil
import socket
import ssl
import subprocess
import threading

import anyio
import pytest

from runtime.errors import ClosedError, ModelError
from runtime.models import HttpConnections, OpenAIChat
from runtime.testing import ScriptedServer
from runtime.transport.fast import FastConnections
from runtime.transport.proxies import Proxies
from tests.models.peers import Collector, RawServer, ask, chunk, delta, head, response

pytestmark = pytest.mark.anyio
UNFINISHED = head() + chunk(delta(content="a")) * 3


@pytest.fixture
async def connections(transport):
    async with transport() as connections:
        yield connections
        assert connections.open == 0


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl program")
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key -out cert "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert", folder / "key")
    return folder / "cert", context


@pytest.fixture
def tls(certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    return certificate[1]


def hang_up(after=b""):
    return lambda peer: peer.sendall(after)


def numbers(server):
    return [number for number, _, _ in server.requests]


async def failure(connections, model):
    with pytest.raises(ModelError) as caught:
        await ask(connections, model)
    return caught.value


async def test_a_connection_is_reused_without_cookies_or_redirects(connections):
    moved = response(b"moved", 307, {"location": "/elsewhere", "set-cookie": "who=me"})
    with RawServer(moved, response()) as server:
        assert (await failure(connections, server.model)).status == 307
        await ask(connections, server.model)
        await ask(connections, server.model)
    assert numbers(server) == [1, 1, 1]
    assert not any("cookie" in lines.lower() for _, lines, _ in server.requests)


async def test_the_most_recent_connections_are_kept_and_used_first(transport):
    with RawServer() as server, RawServer() as other:
        async with transport(max_idle=2) as connections:
            async with connections.post(server.url, {}, b"", connect_timeout=9) as outer:
                await ask(connections, server.model)
                assert (connections.open, connections.idle) == (1, 1)
                while await outer.read():
                    pass
            await ask(connections, server.model)
            await ask(connections, other.model)
            await server.until(lambda: server.ended == 1)
            await ask(connections, server.model)
            assert (numbers(server), connections.idle) == ([1, 2, 1, 1], 2)
        await server.all_closed()
        await other.all_closed()
        with pytest.raises(ClosedError):
            await ask(connections, server.model)


async def test_a_connection_that_dies_under_a_request_is_replaced(connections):
    with RawServer(response(), hang_up(), response()) as server:
        await ask(connections, server.model)
        await ask(connections, server.model)
    assert numbers(server) == [1, 1, 2]


async def test_a_farewell_on_an_idle_connection_is_not_taken_for_an_answer(connections):
    is_idle = threading.Event()

    def answer_and_leave(peer):
        peer.sendall(response())
        is_idle.wait(10)
        peer.sendall(response(b"idle", 408))

    with RawServer(answer_and_leave, response()) as server:
        await ask(connections, server.model)
        is_idle.set()
        await server.all_closed()
        assert (await ask(connections, server.model)).message.text == "Hello"


@pytest.mark.parametrize(
    ("sent", "kind"),
    [(b"", "unavailable"), (b"hush-hush\r\n\r\n", "unavailable"), (UNFINISHED, "incomplete")],
)
async def test_a_broken_answer_is_one_attempt_and_logs_no_key(connections, caplog, sent, kind):
    caplog.set_level(logging.DEBUG)
    with RawServer(hang_up(sent)) as server:
        model = OpenAIChat("m", base_url=f"{server.url}?key=hush-hush", api_key="hush-hush")
        error = await failure(connections, model)
    assert (error.kind, error.retryable, numbers(server)) == (kind, True, [1])
    assert "hush" not in f"{error} {error.__context__} {caplog.text}"


async def test_a_header_that_echoes_the_key_is_not_logged(connections, caplog):
    caplog.set_level(logging.DEBUG)
    with RawServer(response(headers={"x-key": "hush-hush"})) as server:
        await ask(connections, OpenAIChat("m", base_url=server.url, api_key="hush-hush"))
    assert "hush" not in caplog.text


async def test_a_refused_connection_names_the_address(connections):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        error = await failure(connections, OpenAIChat("m", base_url=f"http://{address}"))
    assert (error.kind, error.retryable) == ("unavailable", True)
    assert address in str(error)


async def test_a_silent_handshake_meets_the_connect_timeout(connections, tls):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"https://127.0.0.1:{mute.getsockname()[1]}"
        error = await failure(connections, OpenAIChat("m", base_url=url, connect_timeout=0.01))
    assert error.kind == "timeout"
    assert "connect_timeout" in str(error)


async def test_an_unknown_certificate_is_final(connections, certificate):
    with RawServer(tls=certificate[1]) as server:
        error = await failure(connections, server.model)
    assert not error.retryable
    assert "SSL_CERT_FILE" in str(error)


@pytest.mark.parametrize("how", ["scope", "native"])
@pytest.mark.parametrize("is_secure", [False, True])
@pytest.mark.parametrize("answer", [UNFINISHED, response()], ids=["unfinished", "whole"])
@pytest.mark.slow
async def test_cancelling_at_any_step_closes_the_socket(
    anyio_backend_name, transport, request, how, is_secure, answer
):
    if how == "native" and anyio_backend_name == "trio":
        pytest.skip("trio has only cancel scopes")

    async def pause(steps):
        for _ in range(steps):
            await anyio.lowlevel.checkpoint()

    with RawServer(answer, tls=request.getfixturevalue("tls") if is_secure else None) as server:
        async with transport(max_idle=0) as connections:
            for steps in [*range(30), 45, 70, 200]:
                if how == "native":
                    task = asyncio.create_task(ask(connections, server.model))
                    await pause(steps)
                    task.cancel()
                    await asyncio.wait([task])
                    assert task.cancelled() or task.result()
                else:
                    async with anyio.create_task_group() as group:
                        group.start_soon(ask, connections, server.model)
                        await pause(steps)
                        group.cancel_scope.cancel()
                assert connections.open == 0
            await server.all_closed()
    gc.collect()


async def test_leaving_between_reads_closes_the_socket(connections):
    sink = Collector()
    sink.text = lambda piece: 1 / 0
    with RawServer(UNFINISHED) as server:
        with pytest.raises(ZeroDivisionError):
            await ask(connections, server.model, sink)
        await server.all_closed()
    gc.collect()


async def test_plain_http_goes_through_the_proxy_unless_exempt(connections, monkeypatch):
    with RawServer() as proxy, RawServer() as far, RawServer() as near:
        monkeypatch.setenv("HTTP_PROXY", f"me:p%40ss@127.0.0.1:{proxy.port}")
        monkeypatch.setenv("NO_PROXY", f"example.test, 127.0.0.1:{near.port}")
        await ask(connections, far.model)
        await ask(connections, near.model)
    [(_, lines, _)] = proxy.requests
    assert lines.startswith(f"POST {far.url}/chat/completions ")
    assert base64.b64encode(b"me:p@ss").decode() in lines
    assert (numbers(far), numbers(near)) == ([], [1])


async def test_https_is_tunnelled_and_the_tunnel_reused(connections, tls, monkeypatch):
    def tunnel(peer):
        peer.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        return tls.wrap_socket(peer, server_side=True)

    with RawServer(tunnel, response()) as proxy, RawServer(tls=tls) as far:
        monkeypatch.setenv("ALL_PROXY", f"http://me:pass@127.0.0.1:{proxy.port}")
        for _ in range(2):
            await ask(connections, OpenAIChat("m", base_url=far.url, api_key="hush"))
    connect, *posts = (lines.lower() for _, lines, _ in proxy.requests)
    assert connect.startswith(f"connect 127.0.0.1:{far.port} ")
    assert "hush" not in connect
    assert all("hush" in post and "proxy-auth" not in post for post in posts)
    assert numbers(proxy) == [1, 1, 1]


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(("password", "kind"), [("hush", "auth"), ("1/hush", "unavailable")])
async def test_a_proxy_s_password_is_in_no_error(
    connections, tls, monkeypatch, scheme, password, kind
):
    with RawServer(response(b"wrong password hush", 407)) as proxy, RawServer() as far:
        monkeypatch.setenv("ALL_PROXY", f"http://me:{password}@127.0.0.1:{proxy.port}")
        model = OpenAIChat("m", base_url=f"{scheme}://127.0.0.1:{far.port}")
        error = await failure(connections, model)
    assert (error.kind, error.retryable) == (kind, False)
    assert "hush" not in str(error)


@pytest.mark.parametrize(
    ("entry", "host", "is_direct"),
    [
        ("*", "a.test", True),
        (".A.test", "b.a.test", True),
        ("a.test", "ba.test", False),
        ("a.test:81", "a.test", False),
        ("10.0.0.0/8", "10.1.2.3", True),
        ("[::1]:80", "::1", True),
    ],
)
def test_no_proxy_matches_domains_ports_and_networks(monkeypatch, entry, host, is_direct):
    monkeypatch.setenv("HTTP_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", entry)
    assert (Proxies().choose("http", host, 80) is None) == is_direct


@pytest.mark.parametrize("transport", [HttpConnections])
async def test_giving_a_connection_back_closes_the_idle_ones_that_expired(connections):
    def answer_and_hang_up(peer):
        peer.sendall(response())

    with RawServer(answer_and_hang_up) as gone, RawServer() as other:
        await ask(connections, gone.model)
        await gone.all_closed()
        await ask(connections, other.model)
        assert connections.idle == 1


async def test_an_answer_to_no_request_is_never_given_to_the_next_caller(connections):
    stray = response(delta(content="Not yours") + b"data: [DONE]\n\n")
    with RawServer(response() + stray, response()) as server:
        for _ in range(2):
            assert (await ask(connections, server.model)).message.text == "Hello"


async def test_an_early_hint_and_a_body_that_ends_with_the_connection_are_read(connections):
    body = delta(content="Hello") + b"data: [DONE]\n\n"
    with RawServer(hang_up(b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.0 200 OK\r\n\r\n" + body)) as server:
        assert (await ask(connections, server.model)).message.text == "Hello"


async def test_a_head_with_no_end_is_given_up(connections):
    with RawServer(b"HTTP/1.1 200 OK\r\nx: " + b"y" * 200_000) as server:
        assert (await failure(connections, server.model)).kind == "unavailable"


async def test_many_quick_streams_at_once_each_arrive_whole(connections):
    words = [f"{number} " for number in range(40)]

    async def check(model):
        assert (await ask(connections, model)).message.text == "".join(words)

    async with ScriptedServer(lambda prompt: words, chunk_delay=0.001) as server:
        model = OpenAIChat("m", base_url=server.base_url.replace("127.0.0.1", "localhost"))
        async with anyio.create_task_group() as tasks:
            for _ in range(24):
                tasks.start_soon(check, model)


async def test_a_stray_answer_that_the_loop_has_not_seen_is_not_the_next_caller_s(connections):
    is_idle, is_sent = threading.Event(), threading.Event()

    def answer_twice(peer):
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer.sendall(response())
        is_idle.wait(10)
        peer.sendall(response(delta(content="Not yours") + b"data: [DONE]\n\n"))
        is_sent.set()
        return peer

    with RawServer(answer_twice, response()) as server:
        await ask(connections, server.model)
        is_idle.set()
        is_sent.wait(10)  # Blocks the loop, as a busy one would be.
        assert (await ask(connections, server.model)).message.text == "Hello"


async def test_a_body_may_end_with_a_tls_connection_that_says_no_goodbye(connections, tls):
    with RawServer(hang_up(b"HTTP/1.0 200 OK\r\n\r\nwhole"), tls=tls) as server:
        async with connections.post(server.url, {}, b"", connect_timeout=9) as answer:
            assert [await answer.read(), await answer.read()] == [b"whole", b""]


@pytest.mark.parametrize("transport", [FastConnections])
@pytest.mark.parametrize("is_secure", [False, True])
async def test_a_connection_with_half_a_request_unsent_is_not_kept(connections, tls, is_secure):
    is_over = threading.Event()

    def refuse_early():
        peer, _ = listener.accept()
        with tls.wrap_socket(peer, server_side=True) if is_secure else peer as peer:
            peer.recv(100)
            peer.sendall(response(b"too large", 413))
            is_over.wait(10)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"{'https' if is_secure else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=refuse_early, daemon=True).start()
        async with connections.post(url, {}, bytes(16 << 20), connect_timeout=9) as answer:
            while await answer.read():
                pass
        is_over.set()
    assert (answer.status, connections.idle) == (413, 0)


async def test_a_request_of_many_slices_arrives_whole(transport):
    body = bytes(range(251)) * 4000
    with RawServer() as server:
        async with (
            transport() as connections,
            connections.post(server.url, {}, body, connect_timeout=9) as answer,
        ):
            assert answer.status == 200
    assert server.requests[0][2] == body


@pytest.mark.parametrize("is_secure", [False, True])
async def test_a_body_that_nobody_reads_holds_the_server_up(connections, tls, is_secure):
    piece, most, sent, has_stalled = b"x" * 2**14, 2**24, 0, threading.Event()

    def flood(peer):
        nonlocal sent
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        try:
            peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % most)
            peer.settimeout(0.1)
            while sent < most:
                try:
                    sent += peer.send(piece[: most - sent])
                except TimeoutError:
                    peer.settimeout(None)
                    stalled_at.append(sent)
                    has_stalled.set()
        finally:
            has_stalled.set()
        return peer

    stalled_at = []
    with RawServer(flood, tls=tls if is_secure else None) as server:
        async with connections.post(server.url, {}, b"", connect_timeout=60) as answer:
            await anyio.to_thread.run_sync(has_stalled.wait, abandon_on_cancel=True)
            assert stalled_at
            received = 0
            while data := await answer.read():
                received += len(data)
    assert received == most
