"""The runtime inside an async server: one runtime for the process, one scope for each caller.

The server speaks lines over TCP, so that it needs no framework. With no arguments it uses a
scripted model. `python examples/embed.py MODEL` uses OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import sys
from functools import partial
from tempfile import TemporaryDirectory

import anyio
from anyio.abc import SocketAttribute
from anyio.streams.buffered import BufferedByteReceiveStream

from runtime import Agent, OpenAIResponses, SessionRuntimeError, open_runtime
from runtime.testing import ScriptedModel

# Your authentication. Tenant and user come from it, never from what a caller claims.
ACCOUNTS = {"token-a": ("acme", "ann"), "token-b": ("globex", "bob")}
GONE = (anyio.BrokenResourceError, anyio.IncompleteRead, anyio.DelimiterNotFound)


async def handle(rt, client):
    """Read "TOKEN QUESTION", and stream the reply."""
    async with client:
        try:
            line = await BufferedByteReceiveStream(client).receive_until(b"\n", 65536)
            token, _, question = line.decode(errors="replace").partition(" ")
            await answer(rt, client, token, question)
        except GONE:
            pass  # Leaving `stream` early has cancelled the turn.


async def answer(rt, client, token, question):
    if token not in ACCOUNTS:
        await client.send(b"Unknown token.")
        return
    tenant, user = ACCOUNTS[token]
    chat = rt.scope(tenant=tenant, user=user).session("support")
    try:
        async with chat.stream(question) as turn:
            async for piece in turn.text():
                await client.send(piece.encode())
    except SessionRuntimeError as error:
        await client.send(f"[{type(error).__name__}]".encode())


async def visit(port, token, name):
    for question in (f"I am {name}.", "Who am I?"):
        async with await anyio.connect_tcp("127.0.0.1", port) as server:
            await server.send(f"{token} {question}\n".encode())
            reply = b"".join([data async for data in server]).decode()
        print(f"{name}: {question} -> {reply}")


async def main(model, storage):
    async with (
        open_runtime(Agent(model, system="Be brief."), storage=storage) as rt,
        await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
        anyio.create_task_group() as server,
    ):
        server.start_soon(listener.serve, partial(handle, rt))
        port = listener.extra(SocketAttribute.local_port)
        async with anyio.create_task_group() as visitors:
            visitors.start_soon(visit, port, "token-a", "Ann")
            visitors.start_soon(visit, port, "token-b", "Bob")
        server.cancel_scope.cancel()


if __name__ == "__main__":
    scripted = ScriptedModel(lambda prompt: f"You first said: {prompt.messages[1].text}")
    model = OpenAIResponses(sys.argv[1]) if sys.argv[1:] else scripted
    with TemporaryDirectory() as folder:
        anyio.run(main, model, f"sqlite:///{folder}/chats.db")
