import io
import json

from runtime.transfer.charges import ExportedCharges
from runtime.transfer.exporting import export
from runtime.transfer.importing import read_sessions, restore, restore_charges


def parse(data, to=None):
    return read_sessions(io.BufferedReader(io.BytesIO(data)), to)


async def load(storage, data, to=None):
    results = []
    for incoming in parse(data, to):
        if isinstance(incoming, ExportedCharges):
            await restore_charges(storage, incoming)
        else:
            results.append(await restore(storage, incoming))
    return results


async def dump(storage):
    await export(storage, file := io.BytesIO())
    return file.getvalue()


def jsonl(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values).encode()


SAVED_AS = {
    "as_is": lambda data: data,
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "blank_lines": lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
    "no_final_newline": lambda data: data.rstrip(b"\n"),
    "utf16": lambda data: data.decode().encode("utf-16"),
}
