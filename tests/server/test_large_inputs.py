"""A short request makes little work, and a large file fits wherever the host allows one."""

import base64
from unittest.mock import patch

import pytest
from markdown_it.rules_block import StateBlock

from runtime import Limits, Session
from runtime.server.console.markdown import blocks_of
from runtime.testing import ScriptedModel
from tests.files import image
from tests.server.frontends.test_intents import chatting, user
from tests.server.kit import serving

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("side", [20, 120])
def test_the_parser_gives_up_early_on_a_table_with_far_more_cells_than_characters(side):
    text = "a|" * side + "\n" + "-|" * side + "\n" + "a\n" * side
    with patch.object(StateBlock, "push", autospec=True, side_effect=StateBlock.push) as push:
        assert blocks_of(text) == [(0, ["p", {}, text])]
    assert push.call_count < 5 * len(text)


@pytest.mark.parametrize(
    ("text", "tag"),
    [
        ("a", "p"),
        ("#", "h1"),
        ("-", "ul"),
        (">>>", "blockquote"),
        ("|||||\n-|-|-|-\n|||||", "table"),
    ],
)
def test_the_densest_ordinary_markdown_is_parsed(text, tag):
    [(_, block)] = blocks_of(text)
    assert block[0] == tag


@pytest.mark.parametrize("is_large", [False, True])
async def test_large_attachments_makes_room_for_the_files_of_ag_ui(is_large):
    data = base64.b64encode(image(side=100).data).decode()
    file = {"type": "image", "source": {"type": "data", "value": data, "mimeType": "image/png"}}
    options = {"routes": ["ag-ui"], "max_body_bytes": 300, "large_attachments": is_large}
    async with serving(ScriptedModel(), **options) as server:

        async def status(**more):
            message = {"id": "q1", "role": "user", "content": [file]}
            body = {"threadId": "chat", "runId": "r", "messages": [message], **more}
            return (await server.http.post("/api/v1/ag-ui", json=body)).status_code

        assert await status() == (200 if is_large else 413)
        assert await status(state={"value": [0] * 300}) == 413


async def test_no_more_stored_files_are_read_than_a_message_can_have():
    photo = image()
    limits = Limits(max_total_attachment_bytes=len(photo.data))
    async with chatting(ScriptedModel(), limits=limits) as server:
        await server.session("chat").send("Look.", attachments=[photo])
        files = [{"type": "file", "url": f"/{n}/attachments/{photo.id}"} for n in range(5)]
        read = Session.attachment
        with patch.object(Session, "attachment", autospec=True, side_effect=read) as reads:
            refusal = await server.post(user("Again.", "q2", *files))
        assert (refusal.is_client_error, reads.call_count) == (True, 2)
        assert (await server.post(user("Again.", "q2", files[0]))).status_code == 200
