"""Histories that are not one JSON file: a chat app's zip, and the Agents SDK's SQLite file."""

import json
import re
import sqlite3
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from io import BufferedReader
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, cast

from runtime.errors import SessionRuntimeError
from runtime.transfer.documents import BadLineError, errors_at_line, read_documents
from runtime.transfer.formats import Finder, read_message
from runtime.transfer.left_out import LeftOut, Why
from runtime.transfer.transcript import LIMITS, Transcript

ZIP_START = b"PK\x03\x04"
SQLITE_START = b"SQLite format 3\x00"

# ChatGPT splits a large export into numbered files, and begins an upload's name with its id.
_CONVERSATIONS = re.compile(r"conversations(-\d+)?\.json")
_FILE_ID = re.compile(r"file[-_][A-Za-z0-9]+")


def read_zip(file: BufferedReader, left_out: LeftOut) -> Iterator[Transcript]:
    """Nothing is unpacked to disk, and no member is read past the limit for its kind."""
    if not file.seekable():
        raise SessionRuntimeError("A zip cannot be read from a pipe. Give its path.")
    try:
        with zipfile.ZipFile(file) as archive:
            yield from _read_archive(archive, left_out)
    # zipfile raises RuntimeError for a password, and for a compression that it lacks.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise SessionRuntimeError(
            f"The zip cannot be read: {error}. Download it again, or unpack it first."
        ) from None


def _read_archive(archive: zipfile.ZipFile, left_out: LeftOut) -> Iterator[Transcript]:
    names = {path: PurePosixPath(path).name for path in archive.namelist() if path[-1:] != "/"}
    lists = sorted(path for path, name in names.items() if _CONVERSATIONS.fullmatch(name))
    if not lists:
        raise SessionRuntimeError(
            f"The zip holds {', '.join(list(names)[:5]):.200} but no conversations.json, "
            "which the exports of ChatGPT and Claude have. Unpack it, and import each file."
        )
    files = {found[0]: path for path, name in names.items() if (found := _FILE_ID.match(name))}
    unused = names.keys() - lists

    def find_file(file_id: str) -> bytes | None:
        if file_id not in files:
            return None
        unused.discard(files[file_id])
        with archive.open(files[file_id]) as member:
            return member.read(LIMITS.max_attachment_bytes + 1)

    for path in lists:
        with archive.open(path) as member:
            documents = read_documents(cast(BufferedReader, member))
            try:
                yield from Finder(left_out, find_file).conversations(documents)
            except BadLineError as error:
                raise BadLineError(path, str(error)) from None
    for path in sorted(unused):
        name = names[path]
        left_out.add(Why.UNUSED, name if name.endswith((".json", ".html")) else "other files")


def read_sqlite(file: BufferedReader, left_out: LeftOut) -> Iterator[Transcript]:
    """The file is opened read-only, and may be in use. One session is in memory at a time."""
    if not isinstance(path := getattr(file, "name", None), str) or not Path(path).is_file():
        raise SessionRuntimeError("A SQLite file cannot be read from stdin. Give its path.")
    try:
        with closing(sqlite3.connect(f"{Path(path).resolve().as_uri()}?mode=ro", uri=True)) as db:
            for name, rows in groupby(_select_items(db), key=lambda row: row[0]):
                yield _read_rows(str(name), list(rows), left_out)
    except sqlite3.Error as error:
        raise SessionRuntimeError(f"The SQLite file cannot be read: {error}.") from None


def _select_items(db: sqlite3.Connection) -> Iterator[Any]:
    tables = [name for [name] in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
    # `SQLiteSession` lets its user name the table.
    has_items = "SELECT 1 FROM pragma_table_info(?) WHERE name = 'message_data'"
    found = [name for name in tables if db.execute(has_items, [name]).fetchone()]
    if not found:
        raise SessionRuntimeError(
            f"The SQLite file has the tables {', '.join(tables) or '(none)':.200}, and none has "
            "the column message_data of the OpenAI Agents SDK's sessions. "
            "For a database of session-runtime, use export first."
        )
    # `AdvancedSQLiteSession` keeps the items of all branches in one table.
    on_main = "1"
    if "message_structure" in tables:
        on_main = (
            "id IN (SELECT message_id FROM message_structure WHERE branch_id = 'main') "
            "OR id NOT IN (SELECT message_id FROM message_structure)"
        )
    for table in found:
        quoted = table.replace('"', '""')
        yield from db.execute(
            f"SELECT session_id, id, CAST(message_data AS TEXT), created_at, {on_main} "
            f'FROM "{quoted}" ORDER BY session_id, id'
        )


def _read_rows(name: str, rows: list[Any], left_out: LeftOut) -> Transcript:
    to = Transcript(f"row {rows[0][1]}", left_out, name, is_dated=True)
    for _, number, data, created_at, is_on_main in rows:
        if not is_on_main:
            left_out.add(Why.BRANCH, "messages")
            continue
        with errors_at_line(f"row {number}", "Its message_data is not JSON: "):
            item = json.loads(data or "")
        to.at = created_at
        read_message(item, to, f"row {number}")
    return to
