import base64
import filecmp
import io
import json
import shutil
import sqlite3
import zipfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from runtime import SessionRuntimeError
from runtime.cli import main
from runtime.memory.cleaning import well_formed
from runtime.memory.message_lists import parse_messages
from runtime.storage.in_memory import MemoryStorage
from runtime.transfer.importing import read_sessions, restore
from runtime.transfer.left_out import LeftOut, Why
from runtime.values.records import to_datetime
from tests.transfer.kit import dump, jsonl, load, parse

SAMPLES = Path(__file__).parent / "samples"
PNG = (
    base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
    )
    + b"\xff\xfe\xfb\xff\xfe\xfb"
)  # The two alphabets of base64 spell these bytes differently.
B64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{B64}"

BRIEF, ASK, REPLY = (
    ("system", "Be brief."),
    ("user", "High tide at Elmsea?"),
    ("assistant", "At 06:10."),
)
CALL, RESULT = ("assistant", "", ("tides", {"port": "Elmsea"})), ("tool", "06:10")
OCTOBER, JANUARY = "2025-10-09T08:53:20", "2026-01-02T03:04:05"
# The messages, the title, and the time at which the session began.
EXPECTED = {
    "agents_sdk_items.json": ([ASK, CALL, RESULT, REPLY], None, None),
    "agents_sdk_session.sqlite": ([ASK, CALL, RESULT, REPLY], None, "2026-12-26T10:02:30"),
    "chatbotui_v4.json": ([BRIEF, ASK, REPLY], "Tides", None),
    "chatgpt_conversations.json": ([ASK, REPLY], "Tides", OCTOBER),
    "claude_conversations.json": ([ASK, REPLY], "Tides", JANUARY),
    "langchain_messages_to_dict.json": ([BRIEF, ASK, CALL, RESULT, REPLY], None, None),
    "librechat_linear.json": ([ASK, REPLY], "Tides", JANUARY),
    "openai_legacy_function_call.jsonl": ([ASK, CALL], None, None),
    "openai_legacy_function_role.jsonl": ([ASK, CALL, RESULT, REPLY], None, None),
    "openwebui_export.json": ([ASK, REPLY], "Tides", OCTOBER),
    "pydantic_ai_all_messages.json": (
        [BRIEF, ASK, ("assistant", "", ("tides", {"port": "a"})), RESULT, REPLY],
        None,
        "2026-12-26T10:02:25",
    ),
    "sharegpt.json": ([ASK, CALL, RESULT, REPLY], None, None),
}


def said(session):
    """Also check that a prompt would pair each result with its call."""
    contents = [each.content for each in session.messages]
    assert all(each in well_formed(contents) for each in contents if each.role == "tool")
    return [
        (each.role, each.text, *((c.name, json.loads(c.arguments)) for c in each.tool_calls))
        for each in contents
    ]


def read(value):
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    left_out = LeftOut()
    return list(read_sessions(io.BufferedReader(io.BytesIO(data)), None, left_out)), left_out.counts


def read_path(path):
    with path.open("rb") as file:
        return list(read_sessions(file))


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def chatgpt(*messages, name="c"):
    mapping = {
        str(at): {
            "parent": str(at - 1) if at else None,
            "message": {"author": {"role": role}, "content": content, **(more[0] if more else {})},
        }
        for at, (role, content, *more) in enumerate(messages)
    }
    return {"id": name, "title": None, "mapping": mapping, "current_node": str(len(messages) - 1)}


@pytest.mark.anyio
@pytest.mark.parametrize("name", EXPECTED)
async def test_each_sample_is_stored_once_with_its_calls_title_and_times(
    name, tmp_path, monkeypatch
):
    monkeypatch.setattr("runtime.transfer.plain.now", lambda: 2_000_000_000_000_000)
    messages, title, began = EXPECTED[name]
    path, storage = Path(shutil.copy(SAMPLES / name, tmp_path)), MemoryStorage()
    for result in ("new", "unchanged"):
        [session] = read_path(path)
        assert said(session) == messages
        assert await restore(storage, session) == result
    stored = await storage.session(session.key)
    assert stored.title == title
    for stamp in (stored.created_at, stored.updated_at):
        assert to_datetime(stamp).isoformat()[:18] == (began or "2033-05-18T03:33:20")[:18]
    assert filecmp.cmp(path, SAMPLES / name, shallow=False)
    await load(copy := MemoryStorage(), await dump(storage))
    assert await dump(copy) == await dump(storage)


def test_the_command_counts_what_it_left_out(tmp_path, capsys):
    sample = SAMPLES / "chatgpt_conversations.json"
    assert main(["import", str(sample), "--storage", f"sqlite:///{tmp_path}/chats.db"]) == 0
    out, err = capsys.readouterr()
    assert "new local/me/default/c-1" in out
    assert "only the current branch is taken: messages (1)." in err
    assert "no such field: status (3), weight (3)." in err


def test_a_chatgpt_zip_gives_all_its_parts_with_their_images_tools_and_reasoning():
    def image(name):
        return {"content_type": "image_asset_pointer", "asset_pointer": f"sediment://{name}"}

    first = chatgpt(
        ("user", {"parts": [image("file_0a"), image("file_gone"), "Sum it."]}),
        ("assistant", {"content_type": "thoughts", "thoughts": [{"content": "Use code."}]}),
        ("assistant", {"content_type": "reasoning_recap", "content": "Thought for 1s"}),
        ("assistant", {"content_type": "code", "text": "1+1"}, {"recipient": "python"}),
        ("tool", {"content_type": "execution_output", "text": "2"}),
        ("assistant", {"parts": ["Two."]}),
    )
    members = {
        "conversations-000.json": json.dumps([first]),
        "conversations-001.json": json.dumps([chatgpt(("user", {"parts": ["Hi"]}), name="d")]),
        "file_0a.dat": PNG,
        "user.json": "{}",
    }
    [one, two], left_out = read(zipped(members))
    assert said(one) == [
        ("user", "[A file was not imported.]\nSum it."),
        ("assistant", "", ("python", {"input": "1+1"})),
        ("tool", "2"),
        ("assistant", "Two."),
    ]
    assert one.messages[0].attachments[0].data == PNG
    assert one.messages[1].content.reasoning == "Use code."
    assert said(two) == [("user", "Hi")]
    assert left_out == {
        Why.NO_BYTES: {"image": 1},
        Why.KIND: {"reasoning_recap": 1},
        Why.UNUSED: {"user.json": 1},
    }


def test_a_claude_reply_is_split_at_its_tool_calls_though_they_have_no_ids():
    blocks = [
        {"type": "thinking", "thinking": "Look it up."},
        {"type": "text", "text": "One moment."},
        {"type": "tool_use", "id": None, "name": "tides", "input": {"port": "Elmsea"}},
        {
            "type": "tool_result",
            "name": "tides",
            "is_error": True,
            "content": [{"type": "text", "text": "06:10"}],
        },
        {"type": "text", "text": "At 06:10."},
    ]
    document = {"file_name": "a.txt", "extracted_content": "Elmsea"}
    messages = [
        {
            "uuid": "u",
            "sender": "human",
            "text": "When?",
            "attachments": [document],
            "files": [{"file_name": "a.txt"}],
        },
        {"uuid": "old", "parent_message_uuid": "u", "sender": "assistant", "text": "Never."},
        {"uuid": "new", "parent_message_uuid": "u", "sender": "assistant", "content": blocks},
    ]
    [session], left_out = read([{"uuid": "c", "chat_messages": messages}, {"chat_messages": []}])
    assert said(session) == [
        ("user", "When?\n[a.txt]\nElmsea"),
        ("assistant", "One moment.", CALL[2]),
        RESULT,
        REPLY,
    ]
    assert session.messages[1].content.reasoning == "Look it up."
    assert session.messages[2].content.is_error
    assert left_out == {Why.BRANCH: {"messages": 1}, Why.EMPTY: {"conversations": 1}}


def test_parallel_calls_are_one_round_and_a_hosted_call_is_counted():
    items = [
        {"role": "user", "content": "Both?"},
        {"type": "web_search_call", "id": "w"},
        *({"type": "function_call", "call_id": c, "name": c, "arguments": "{}"} for c in "ab"),
        {
            "type": "function_call_output",
            "call_id": "b",
            "output": [{"type": "input_image", "image_url": URL}],
        },
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "file", "size": 1}]},
    ]
    [session], left_out = read(items)
    assert said(session)[1:] == [
        ("assistant", "", ("a", {}), ("b", {})),
        ("tool", ""),
        ("tool", '[{"type": "file", "size": 1}]'),
    ]
    assert session.messages[2].attachments[0].data == PNG
    assert left_out == {Why.KIND: {"web_search_call": 1}}


def test_what_langchain_itself_writes_is_read_in_each_of_its_forms():
    lc = pytest.importorskip("langchain_core.messages")
    dumpd = pytest.importorskip("langchain_core.load").dumpd
    call = {"id": "c1", "name": "tides"}
    messages = [
        lc.HumanMessage([ASK[1], {"type": "image", "base64": B64, "mime_type": "image/png"}]),
        lc.AIMessage(
            [{"type": "tool_use", "input": {"port": "Elmsea"}, **call}],
            tool_calls=[{"args": {"port": "Elmsea"}, **call}],
        ),
        lc.ToolMessage("06:10", tool_call_id="c1", status="error"),
        lc.AIMessageChunk("At 06:10."),
    ]
    for form in (
        lc.messages_to_dict(messages),
        dumpd(messages),
        [m.model_dump() for m in messages],
    ):
        [session], _ = read({"messages": form})
        assert said(session) == [ASK, CALL, RESULT, REPLY]
        assert session.messages[0].attachments[0].data == PNG
        assert session.messages[2].content.is_error


def test_what_pydantic_ai_itself_writes_is_read_with_its_files():
    ai = pytest.importorskip("pydantic_ai.messages")
    image, at = ai.BinaryContent(PNG, media_type="image/png"), datetime(2020, 1, 2, tzinfo=UTC)
    messages = [
        ai.ModelRequest([ai.UserPromptPart([ASK[1], image], timestamp=at)], conversation_id="a"),
        ai.ModelResponse(
            [ai.ThinkingPart("Hm."), ai.ToolCallPart("tides", {"port": "Elmsea"}, "1")]
        ),
        ai.ModelRequest([ai.ToolReturnPart("tides", [{"at": 6}, image], "1")], conversation_id="b"),
    ]
    [session], _ = read(ai.ModelMessagesTypeAdapter.dump_json(messages))
    assert said(session) == [ASK, CALL, ("tool", '{"at": 6}')]
    assert [file.data for each in session.messages for file in each.attachments] == [PNG, PNG]
    assert session.messages[1].content.reasoning == "Hm."
    assert to_datetime(session.messages[0].created_at) == at


def test_a_database_in_use_gives_each_session_and_names_a_bad_row(tmp_path):
    path = Path(shutil.copy(SAMPLES / "agents_sdk_session.sqlite", tmp_path / "a?b#.db"))
    insert = "INSERT INTO agent_messages (session_id, message_data) VALUES ('pier', ?)"
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(insert, ['{"role": "user", "content": "Hi"}'])
        assert [each.key.conversation for each in read_path(path)] == ["harbour", "pier"]
        db.execute("CREATE TABLE message_structure AS SELECT 5 message_id, 'other' branch_id")
        assert [each.key.conversation for each in read_path(path)] == ["harbour"]
        db.execute(insert, ["{"])
        with pytest.raises(SessionRuntimeError, match="row 6: Its message_data is not JSON"):
            read_path(path)
        db.execute("DROP TABLE agent_messages")
        with pytest.raises(SessionRuntimeError, match="has the tables agent_sessions"):
            read_path(path)


def test_an_older_call_meets_its_result_across_two_appends():
    call = {"role": "assistant", "function_call": {"name": "tides", "arguments": "{}"}}
    result = {"role": "function", "name": "tides", "content": "06:10"}
    contents = [parse_messages([each], 100)[0].content for each in (call, result)]
    assert contents[0].tool_calls[0].name == "tides"
    assert well_formed(contents) == contents
    mirrored = call | {"tool_calls": [{"id": "1", "function": call["function_call"]}]}
    assert [each.id for each in parse_messages([mirrored], 100)[0].content.tool_calls] == ["1"]


HEADER = {"type": "header", "format": "session-runtime", "version": 2}
REFUSED = {
    r"message 1: Found an object with the fields .'speaker'.* takes .*ChatGPT": [{"speaker": "a"}],
    "Found an object of type 'humane'": [{"type": "humane", "data": {}}],
    "Found the value 7": 7,
    "conversation 2, Found an object": [{"messages": []}, {"chats": []}],
    "ChatGPT's, but lacks the field 'author'": {"mapping": {"a": {"message": {"id": "a"}}}},
    "Claude's, but a field has the wrong type": {"chat_messages": 3},
    "its own ancestor": {"mapping": {"a": {"parent": "b"}, "b": {"parent": "a"}}},
    "current message, 'x', is missing": {"mapping": {}, "current_node": "x"},
    "nested too deeply": b"[" * 200_000,
    "at most 1000 tool calls": [{"from": "function_call", "value": [{"name": "a"}] * 1001}],
    "holds notes.txt but no conversations.json": zipped({"notes.txt": ""}),
    "conversations.json: line 1: It is not JSON": zipped({"conversations.json": "[{"}),
    "The zip cannot be read": zipped({"conversations.json": "[]"})[:-9],
    "cannot be read from stdin": b"SQLite format 3\x00",
    "export that was wrapped in an array": [HEADER, {"type": "end", "sessions": 0}],
    "version must be an integer, not '2'": HEADER | {"version": "2"},
    "line 2: .*type is 'sesion'": jsonl([HEADER, {"type": "sesion"}]),
    "line 2: .*no field 'type', only 'tpye'": jsonl([HEADER, {"tpye": "session"}]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(cause):
    with pytest.raises(SessionRuntimeError, match=cause):
        read(REFUSED[cause])


@pytest.mark.parametrize("filler", [" ", "\n"])
def test_a_huge_value_is_refused_in_a_zip_too(filler, monkeypatch):
    monkeypatch.setattr("runtime.transfer.documents.MAX_VALUE_CHARS", 1000)
    data = f"[{filler * 1000}]".encode()
    for file in (data, zipped({"conversations.json": data})):
        with pytest.raises(SessionRuntimeError, match="longer than 1000 characters"):
            list(parse(file))


def damaged(value):
    """The value, with each place in it given each other type in turn."""
    yield from (None, 7, "x", [None], {"x": []})
    if isinstance(value, dict):
        for name, held in value.items():
            yield from (value | {name: each} for each in damaged(held))
    elif isinstance(value, list):
        for at, held in enumerate(value):
            yield from ([*value[:at], each, *value[at + 1 :]] for each in damaged(held))


@pytest.mark.parametrize("name", [name for name in EXPECTED if ".json" in name])
def test_a_field_of_the_wrong_type_is_read_or_refused_and_never_crashes(name):
    causes = []
    for value in damaged(json.loads((SAMPLES / name).read_bytes())):
        try:
            read(value)
        except SessionRuntimeError as error:
            causes.append(str(error))
    assert causes
    assert all(cause.startswith("line 1: ") for cause in causes)
