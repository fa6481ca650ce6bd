"""A Chat Completions server over TLS, for one run. It shares the cores, so it does little.

It prints its URL, and serves until its input closes. It then prints when it sent each chunk.
"""

import asyncio
import json
import random
import ssl
import sys
import time
from functools import cache
from types import SimpleNamespace

import httptools
import uvloop

from benchmarks.compare import work

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
# An earlier turn takes this long, so that the sessions overlap and each opens a connection.
_EARLIER_TURN_SECONDS = 0.3
_PADDINGS = range(16)


def _frame(data):
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def _chunk(delta, *, padding=0, finish_reason=None, usage=None):
    """Give an event with the fields of OpenAI's, which pads each to hide the token's length."""
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    fields = {
        "id": "chatcmpl-Bq7Zk2mVx9TfLw4RcYh8NdJs3GpUe",
        "object": "chat.completion.chunk",
        "created": 1_800_000_000,
        "model": "scripted",
        "service_tier": "default",
        "system_fingerprint": "fp_5d1c7e90ab",
        "choices": [] if usage else [choice],
        "usage": usage,
        "obfuscation": "x" * padding,
    }
    return _frame(json.dumps(fields, separators=(",", ":"), ensure_ascii=False))


@cache
def _text(piece, padding):
    return _chunk({"content": piece}, padding=padding)


_OPENING = _HEAD + _chunk({"role": "assistant", "content": "", "refusal": None})
_ENDING = (
    _chunk({}, finish_reason="stop")
    + _chunk({}, usage={"prompt_tokens": 900, "completion_tokens": 200, "total_tokens": 1100})
    + _frame("[DONE]")
    + b"0\r\n\r\n"
)


class Connection(asyncio.Protocol):
    """The `on_` methods are httptools' callbacks."""

    def __init__(self, args, sent):
        self._args, self._sent = args, sent
        self._loop = asyncio.get_running_loop()
        self._body = []
        self.on_body = self._body.append
        self.data_received = httptools.HttpRequestParser(self).feed_data

    def connection_made(self, transport):
        self._transport = transport

    def on_message_complete(self):
        args, messages = self._args, json.loads(b"".join(self._body))["messages"]
        self._body.clear()
        session, turn = work.identify([(m["role"], m["content"]) for m in messages], args.chunks)
        pieces = work.reply(session, turn, args.chunks)
        self._transport.write(_OPENING)
        if turn < args.earlier_turns:
            whole = _chunk({"content": "".join(pieces)}) + _ENDING
            self._loop.call_later(_EARLIER_TURN_SECONDS, self._send, [whole], [], 0)
            return
        frames = list(map(_text, pieces, random.choices(_PADDINGS, k=len(pieces))))
        frames[-1] += _ENDING
        times = self._sent[f"{session} {turn}"] = []
        due = self._loop.time() + args.chunk_delay
        self._loop.call_at(due, self._send, frames, times, due)

    def _send(self, frames, times, due):
        if self._transport.is_closing():
            return
        times.append(time.monotonic())
        self._transport.write(frames[len(times) - 1])
        if len(times) < len(frames):
            due += self._args.chunk_delay
            self._loop.call_at(due, self._send, frames, times, due)


async def serve(args):
    tls, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), {}
    tls.load_cert_chain(args.certificate, args.key)
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(args, sent), "127.0.0.1", 0, ssl=tls, backlog=4096
    )
    print(f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    server.close()
    print(json.dumps(sent))


if __name__ == "__main__":
    uvloop.run(serve(SimpleNamespace(**json.loads(sys.argv[1]))))
