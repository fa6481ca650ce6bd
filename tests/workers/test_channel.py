import socket
import threading

import anyio
import pytest

from runtime.workers.channel import TEXT, Channel

pytestmark = pytest.mark.anyio


async def test_a_sender_is_held_up_until_its_frames_are_read_and_none_is_lost_at_its_exit():
    messages = [(1, TEXT, "é" * 2_000_000), (2, TEXT, "\ud800"), (3, TEXT, "last")]
    ours, theirs = socket.socketpair()
    sender, sent_first = Channel(theirs), threading.Event()

    def send():
        with theirs:
            for message in messages:
                sender.send_blocking([message])
                sent_first.set()

    async def receive_all(channel):
        while True:
            received.extend(await channel.receive())

    received = []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, send)
        await anyio.wait_readable(ours)
        assert not sent_first.is_set()
        with ours, Channel(ours) as channel, pytest.raises(ConnectionResetError):
            await receive_all(channel)
    assert received == messages
