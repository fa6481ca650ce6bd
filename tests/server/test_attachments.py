"""Attachments come in as data URLs, and go back only to their owner, as inert downloads."""

import base64
import json
import threading
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import anyio
import pytest

from runtime import Agent, Attachment, Limits
from runtime.server import ChatApi
from runtime.testing import ScriptedModel, ToolCall
from tests.files import image, pdf
from tests.server.kit import CHAT, COMPLETIONS, GATEWAY, asking, bearer, serving

pytestmark = pytest.mark.anyio

PHOTO = image(name='"; x.html')
REPORT = Attachment(pdf(), "application/pdf", name="report.pdf")
MEMORY = {"X-Conversation-Id": "chat"}


def url(file):
    return f"data:{file.media_type};base64,{base64.b64encode(file.data).decode()}"


def uploads(*files):
    return {"attachments": [{"url": url(each), "name": each.name} for each in files]}


def image_part(address):
    return {"type": "image_url", "image_url": {"url": address, "detail": "auto"}}


async def test_each_route_that_takes_a_question_takes_attachments():
    model, files = ScriptedModel(), uploads(PHOTO, REPORT)
    async with serving(model) as server:
        preview = await server.http.post(f"{CHAT}/preview", json={"text": "", **files})
        await server.http.post(f"{CHAT}/turns", json={"text": "", **files})
        await server.http.get(f"{CHAT}/turns/1/events")
        await server.http.post(GATEWAY, json={"query": "Look.", **files})
        history = await server.http.get(f"{CHAT}/messages")
    assert [each.messages[0].attachments for each in model.prompts] == [(PHOTO.ref, REPORT.ref)] * 2
    shown = [
        {"id": each.id, "media_type": each.media_type, "name": each.name, "size": len(each.data)}
        for each in (PHOTO, REPORT)
    ]
    assert [each.json()["messages"][0]["attachments"] for each in (preview, history)] == [shown] * 2


@pytest.mark.parametrize("headers", [{}, MEMORY])
async def test_openais_parts_are_decoded_off_the_loop_and_kept_from_observers(headers, monkeypatch):
    model, seen, threads, decode = ScriptedModel(), [], set(), Attachment.from_data_url

    def noting(*arguments, **options):
        threads.add(threading.current_thread())
        return decode(*arguments, **options)

    def observer(operation):
        seen.append(operation.messages[-1]["content"])
        return nullcontext(Mock())

    monkeypatch.setattr(Attachment, "from_data_url", noting)
    file = {"type": "file", "file": {"filename": "report.pdf", "file_data": url(REPORT)}}
    parts = [{"type": "text", "text": "Look."}, image_part(url(PHOTO)), file]
    async with serving(model, observers=[observer]) as server:
        answer = await server.http.post(COMPLETIONS, json=asking(parts), headers=headers)
    assert answer.status_code == 200
    assert model.prompts[0].attachments == {PHOTO.id: PHOTO.data, REPORT.id: REPORT.data}
    assert [model.prompts[0].messages[0].text] == seen == ["Look."]
    assert threading.current_thread() not in threads


async def test_one_tenants_uploads_do_not_queue_ahead_of_anothers():
    order, may_go_on = [], threading.Event()

    def work(tenant):
        may_go_on.wait()
        order.append(tenant)

    service = ChatApi(Agent(ScriptedModel()), identity=lambda: None, storage="memory://")._service
    async with service.running(), anyio.create_task_group() as tasks:
        for tenant in ["flood"] * 5 + ["quiet"]:
            tasks.start_soon(service.decode, tenant, partial(work, tenant))
            await anyio.wait_all_tasks_blocked()
        may_go_on.set()
    assert order.index("quiet") == 1


async def test_a_file_that_cannot_be_taken_is_refused_with_the_cause():
    model = ScriptedModel()
    async with serving(model) as server:
        for address, cause in (
            (f"{server.url}/health", "No URL is fetched"),
            ("data:image/png;base64,ab-_", "valid base64"),
            ("data:image/svg+xml;base64,PHN2Zy8+", "must be one of"),
            ("data:image/png;base64,PHN2Zy8+", "are not image/png"),
        ):
            for path, body, param in (
                (f"{CHAT}/turns", {"text": "", "attachments": [{"url": address}]}, "attachments.0"),
                (COMPLETIONS, asking([image_part(address)]), "messages.0"),
            ):
                answer = await server.http.post(path, json=body)
                error = answer.json()["error"]
                assert (answer.status_code, error["param"]) == (400, param)
                assert cause in error["message"]
        by_id = asking([{"type": "file", "file": {"file_id": "file-1"}}])
        assert "no files by id" in (await server.http.post(COMPLETIONS, json=by_id)).text
    assert model.prompts == []


async def test_one_is_served_only_from_its_own_session_and_never_as_active_content():
    path = f"{CHAT}/attachments/{PHOTO.id}"
    async with serving(ScriptedModel()) as server:
        await server.session("chat").send("Look.", attachments=[PHOTO])
        await server.session("a/attachments").send("Hi")
        got = await server.http.get(path)
        refused = [await server.http.get(path, headers=bearer(key)) for key in ("bob", "eve")]
        refused += [await server.http.get(path.replace("chat", "a/attachments"))]
        refused += [await server.http.get(f"{CHAT}/attachments/nothing")]
        await server.http.delete(CHAT)
        refused += [await server.http.get(path)]
        assert (await server.http.get("/api/v1/sessions/a/attachments/messages")).json()["messages"]
    assert {(each.status_code, each.text) for each in refused} == {(404, refused[0].text)}
    assert (got.content, got.headers["content-type"]) == (PHOTO.data, "image/png")
    assert got.headers["content-disposition"] == f'attachment; filename="{PHOTO.id}.png"'
    assert got.headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in got.headers["content-security-policy"]
    assert "no-store" in got.headers["cache-control"]


@pytest.mark.parametrize("reveal", [(), ("tools",)])
async def test_a_tools_files_are_as_private_as_its_text(reveal):
    def look():
        """Take a photo."""
        return PHOTO

    agent = Agent(ScriptedModel([ToolCall("a", "look", "{}"), "Seen."]), tools=[look])
    async with serving(agent, reveal=reveal) as server:
        await server.session("chat").send("Look.")
        assert (PHOTO.id in (await server.http.get(f"{CHAT}/messages")).text) == bool(reveal)


@pytest.mark.parametrize("is_large", [False, True])
async def test_large_attachments_makes_room_for_files_and_nothing_else(is_large):
    files = [image(seed, side=100) for seed in (1, 2)]
    limits = Limits(max_total_attachment_bytes=sum(len(each.data) for each in files))
    options = {"limits": limits, "max_body_bytes": 500, "large_attachments": is_large}
    async with serving(ScriptedModel(), **options) as server:

        async def status(body):
            content = json.dumps(body).replace("/", "\\/")  # As some encoders do.
            headers = {"Content-Type": "application/json"}
            answer = await server.http.post(f"{CHAT}/turns", content=content, headers=headers)
            return answer.status_code

        assert await status({"text": "Look.", **uploads(*files)}) == (202 if is_large else 413)
        assert await status({"text": "x" * 500}) == 413
        assert await status({**uploads(files[0]), "text": "x" * 500}) == 413
        assert await status({"text": "", **uploads(*files, *files)}) == 413
