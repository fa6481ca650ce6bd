"""`history`: print one transcript."""

from argparse import Namespace
from dataclasses import asdict
from textwrap import indent

import anyio

from runtime.cli.stored import existing, label, print_json
from runtime.cli.terminal import one_line, printable
from runtime.errors import NotFoundError
from runtime.memory.speakers import speaker
from runtime.sessions.transcript import to_messages
from runtime.storage.fair_reads import ReadLane
from runtime.storage.live_turns import read_live
from runtime.storage.urls import open_storage
from runtime.values.keys import SessionKey
from runtime.values.limits import Limits
from runtime.values.messages import Message, Role, TurnStatus
from runtime.values.replaced import NONE_REPLACED

_PAGE = 1000


def run(args: Namespace) -> int:
    anyio.run(_print_history, args)
    return 0


async def _print_history(args: Namespace) -> None:
    key = SessionKey(args.tenant, args.user, args.source, args.conversation)
    async with open_storage(existing(args.storage), create=False) as storage:
        if (session := await storage.session(key)) is None:
            raise NotFoundError(f"There is no session {label(key)}. `sessions` lists them.")
        last, reader = session.last_turn, ReadLane(storage, Limits()).of(key)
        hidden = NONE_REPLACED if args.replaced else session.replaced
        for first in range(hidden.start_of_last(args.limit or last, last), last + 1, _PAGE):
            turns = await read_live(reader, session.id, hidden, first, min(first + _PAGE - 1, last))
            for message in to_messages(session, turns):
                if args.json:
                    print_json(asdict(message))
                else:
                    print(_show(message))


def _show(message: Message) -> str:
    who = one_line(speaker(message.role, message.author))
    heading = f"{message.turn} {who} {message.created_at:%Y-%m-%d %H:%M:%S}"
    if message.role is Role.USER and message.status is not TurnStatus.COMPLETED:
        heading += f" [{message.status}] {one_line(message.error or '')}".rstrip()
    if message.role is Role.USER and message.replaced_by:
        heading += f" [replaced by {message.replaced_by}]"
    calls = [f"calls {call.name}({call.arguments})" for call in message.tool_calls]
    # A tool's text may name its files already.
    files = [ref.placeholder for ref in message.attachments if ref.placeholder not in message.text]
    body = "\n".join(filter(None, (*files, message.text, *calls)))
    # Indented, so that no text can pass for a heading.
    return f"{heading}\n{indent(printable(body), '    ')}"
