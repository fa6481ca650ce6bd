"""A prompt with large attachments is rendered off the loop, in steps that free the GIL."""

import base64
import json
import random
import threading

import anyio
import pytest

from runtime import Agent, AnthropicMessages, Attachment, OpenAIChat, OpenAIResponses, open_runtime
from runtime.model import Prompt
from runtime.testing import ScriptedModel
from runtime.values.messages import PromptMessage, Role, attachment_part
from tests.kit import session
from tests.sessions.test_attachments import CAT

LARGE = Attachment(CAT.data + random.Random(0).randbytes(2**21), "image/png")


@pytest.mark.anyio
async def test_a_tenants_large_prompts_hold_up_neither_the_loop_nor_another_tenants():
    loop, began, go = threading.current_thread(), threading.Event(), threading.Event()

    class Slow(ScriptedModel):
        def render(self, prompt):
            if prompt.attachments and "slow" in prompt.messages[-1].text:
                began.set()
                assert threading.current_thread() is not loop
                assert go.wait(60)
            return super().render(prompt)

    async with open_runtime(Agent(Slow("a")), storage="memory://") as rt:
        try:
            chats = [session(rt, name, tenant="noisy") for name in "abc"]
            turns = [await chat.start("slow", attachments=[LARGE]) for chat in chats]
            await anyio.to_thread.run_sync(began.wait)
            await session(rt).send("quick", attachments=[LARGE])
        finally:
            go.set()
        assert [(await turn.result()).text for turn in turns] == ["a"] * 3


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses, AnthropicMessages])
def test_a_file_is_encoded_in_pieces_and_never_scanned_as_json(kind, monkeypatch):
    def only_short(function):
        def checked(value):
            assert len(value) < 2**20
            return function(value)

        return checked

    expected, text = base64.b64encode(LARGE.data).decode(), 'Łódź "😀"\n'
    monkeypatch.setattr(base64, "b64encode", only_short(base64.b64encode))
    monkeypatch.setattr(
        json.encoder, "encode_basestring", only_short(json.encoder.encode_basestring)
    )
    message = PromptMessage(Role.USER, text + "\ud83d", parts=(attachment_part(LARGE.ref),))
    prompt = Prompt((message,), attachments={LARGE.ref.id: LARGE.data})
    request = kind("m", api_key="k").render(prompt)
    assert request.isascii()
    assert request.count(f'{expected}"') == 1
    assert json.dumps(text + "\ufffd") in json.dumps(json.loads(request))
