import io
import json

import pytest

from runtime import Agent, ConflictError, open_runtime
from runtime.storage.base import DamagedError
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.urls import open_storage
from runtime.testing import ScriptedModel
from runtime.transfer.documents import BadLineError
from runtime.transfer.exporting import export
from tests.kit import Connection, session
from tests.sessions.test_attachments import CAT, DOG, carried, data_url
from tests.transfer.kit import load

pytestmark = pytest.mark.anyio


async def add_turn(storage, *attachments):
    model = ScriptedModel("ok")
    async with open_runtime(Agent(model), storage=storage) as rt:
        await session(rt).send("look", attachments=attachments)
    return carried(model.prompts[0])


async def exported(storage):
    await export(storage, file := io.BytesIO())
    return file.getvalue()


async def test_attachments_are_still_in_the_prompt_after_an_export_and_import(sqlite):
    source = MemoryStorage()
    async with open_storage(sqlite) as target:
        await add_turn(source, CAT)
        assert await load(target, await exported(source)) == ["new"]
        await add_turn(source, CAT, DOG)
        data = await exported(source)
        assert await load(target, data + data) == ["updated", "unchanged"]
        assert await exported(target) == data
    assert data.count(b'"base64"') == 2
    assert await add_turn(sqlite) == [CAT.data, CAT.data, DOG.data]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"base64":"iVBORw0KGgoA', b'"base64":"iVBORw0KGgoB', "do not match its id"),
        (b'"attachments":1', b'"attachments":2', "Attachment 2 of 2 is missing"),
        (b',"attachments":1', b"", "whose line is missing"),
        (b"image/png", b"text/html", "must be one of"),
        (b'"size":', b'"size":1', "wrong type, size or tokens"),
        (b'"tokens":85', b'"tokens":"many"', "wrong type, size or tokens"),
        (b',"tokens":85', b"", "with no 'tokens'"),
        (b'"role":"user"', b'"role":"assistant"', "no user's or tool's"),
    ],
)
async def test_a_damaged_export_is_refused(old, new, cause):
    await add_turn(source := MemoryStorage(), CAT)
    with pytest.raises(BadLineError, match=cause):
        await load(MemoryStorage(), (await exported(source)).replace(old, new))


async def test_an_export_reports_an_attachment_that_storage_lost():
    await add_turn(source := MemoryStorage(), CAT)
    next(iter(source._by_id.values())).blobs.clear()
    with pytest.raises(DamagedError, match=CAT.id):
        await exported(source)


async def test_plain_messages_bring_their_images_unless_format_1_is_alive():
    content = [{"type": "image_url", "image_url": {"url": data_url(CAT)}}]
    data, target = json.dumps([{"role": "user", "content": content}]).encode(), MemoryStorage()
    with pytest.raises(ConflictError, match="older session-runtime"):
        await load(Connection(target, oldest_version=1), data)
    assert await load(target, data) == ["new"]
    assert data_url(CAT).partition(",")[2].encode() in await exported(target)
