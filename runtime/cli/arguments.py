"""The commands and their options."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from datetime import date, datetime

from runtime.cli.bench_arguments import add_bench
from runtime.cli.model_arguments import add_model
from runtime.errors import InvalidInputError
from runtime.values.keys import check_part

SUMMARY_SIZES = {
    "max_messages": "the verbatim messages before a cut",
    "keep_messages": "the verbatim messages after a cut",
    "summary_chars": "the longest summary",
    "piece_chars": "the most transcript in one request",
}
_SCOPE = {"--tenant": "local", "--user": "me", "--source": "default"}
_DEFAULT = "default: %(default)s"
_MAX_JOBS = 256


def parser() -> ArgumentParser:
    root = ArgumentParser(
        prog="session-runtime", description="Isolated, durable, streaming LLM conversations."
    )
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str, module: str | None = None) -> ArgumentParser:
        added = commands.add_parser(name, help=about, description=about)
        added.set_defaults(module=module or name)
        return added

    demo = command("demo", "Run many sessions at once, and check that nothing crosses or is lost.")
    add_model(demo, required=False)

    chat = command("chat", "Hold a stored conversation. Ctrl-C cancels a reply; Ctrl-D leaves.")
    _add_session(chat)
    add_model(chat, required=True)
    chat.add_argument("--system", type=_text, help="the system prompt")
    chat.add_argument(
        "--attach",
        action="append",
        default=[],
        metavar="FILE",
        help="an image or a PDF for the first message; repeatable",
    )

    sessions = command("sessions", "List the stored sessions.")
    _add_filters(sessions)
    sessions.add_argument("--json", action="store_true", help="print a JSON object a line")

    history = command("history", "Print a session's transcript.")
    _add_session(history)
    history.add_argument("--limit", type=_positive, metavar="N", help="only the last N turns")
    history.add_argument(
        "--replaced", action="store_true", help="also the turns that were replaced"
    )
    history.add_argument("--json", action="store_true", help="print a JSON object a line")

    usage = command("usage", "Print the tokens that each tenant's model calls have used.")
    _add_storage(usage)
    usage.add_argument("--tenant", type=_name, help="only this tenant's calls")
    usage.add_argument("--user", type=_name, help="only this user's; it needs --tenant")
    usage.add_argument("--since", type=_day, metavar="DAY", help="the first UTC day, as 2027-01-01")
    usage.add_argument("--until", type=_day, metavar="DAY", help="the last UTC day")
    usage.add_argument(
        "--by", action="append", choices=("user", "day", "model", "purpose"), help="repeatable"
    )
    usage.add_argument("--format", choices=("table", "json", "csv"), default="table", help=_DEFAULT)

    export = command("export", "Write sessions and charges as JSON Lines.")
    _add_filters(export)
    export.add_argument("-o", "--output", default="-", metavar="FILE", help="default: stdout")

    importing = command("import", "Read an export, or histories from other tools.", "importing")
    importing.add_argument("file", help="- is stdin")
    _add_storage(importing)
    lists = importing.add_argument_group("where histories from elsewhere go")
    for option, default in _SCOPE.items():
        lists.add_argument(option, type=_name, help=f"default: {default}")
    lists.add_argument("--conversation", type=_name, help="the name, or the start of many names")

    summarize = command("summarize", "Bring summaries up to date. It can be stopped and rerun.")
    _add_filters(summarize)
    add_model(summarize, required=True)
    summarize.add_argument(
        "--jobs", type=_jobs, default=4, metavar="N", help=f"model calls at once; {_DEFAULT}"
    )
    for unit in ("requests", "tokens"):
        summarize.add_argument(
            f"--{unit}-per-minute", type=_positive, metavar="N", help="default: no limit"
        )
    summarize.add_argument(
        "--updated-since",
        type=_time,
        metavar="TIME",
        help="only the sessions that were active since, such as 2027-03-01 or 2027-03-01T09:00Z",
    )
    summarize.add_argument(
        "--whole",
        action="store_true",
        help="print a summary of each whole conversation, as a JSON object a line",
    )
    summarize.add_argument("--max-tokens", type=_positive, metavar="N", help="caps each reply")
    summarize.add_argument("--prompt", type=_text, help="the instruction for summaries")
    for name, about in SUMMARY_SIZES.items():
        summarize.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=about)

    _add_storage(command("migrate", "Create or upgrade the schema, and do nothing else."))

    _add_serve(command("serve", "Serve the HTTP API, OpenAI's routes and the console."))
    add_bench(command("bench", "Measure how much load a setup holds, and check it meanwhile."))
    return root


def _add_serve(serve: ArgumentParser) -> None:
    serve.epilog = "Each option can also be set as SESSION_RUNTIME_<NAME>, or in the --config file."
    serve.add_argument("--config", metavar="FILE", help="a TOML file of these options")
    serve.add_argument("--host", help="default: 127.0.0.1")
    serve.add_argument("--port", help="default: 8000")
    serve.add_argument(
        "--cors", action="append", metavar="ORIGIN", help="let its pages call the API; repeatable"
    )
    serve.add_argument(
        "--app", metavar="MODULE:ATTRIBUTE", help="your own agent, handler or agent factory"
    )
    add_model(serve, required=False)
    serve.add_argument("--system", metavar="TEXT", help="the system prompt; users are not shown it")
    serve.add_argument(
        "--client-instructions",
        action=BooleanOptionalAction,
        help="add clients' system messages to the system prompt; default: on OpenAI's route",
    )
    for option, about in (
        ("--recall", "quote older messages that match the question"),
        ("--summaries", "have the model summarize older messages"),
    ):
        # None, so that a flag that is left out does not beat the environment or the file.
        serve.add_argument(option, action="store_true", default=None, help=about)
    serve.add_argument("--storage", metavar="URL", help="default: sqlite:///chats.db")
    serve.add_argument("--redis", metavar="URL", help="to share live events and rate limits")
    serve.add_argument(
        "--key", action="append", metavar="KEY=TENANT:USER", help="a Bearer key; repeatable"
    )
    serve.add_argument("--operator-key", metavar="KEY", help="the key that may read metrics")
    serve.add_argument("--workers", metavar="N", help="processes; default: 1")
    serve.add_argument("--grace", metavar="SECONDS", help="for open turns at SIGTERM; default: 10")
    serve.add_argument(
        "--resume", action=BooleanOptionalAction, help="finish turns after a crash or a restart"
    )
    serve.add_argument(
        "--large-attachments",
        action=BooleanOptionalAction,
        help="take 20 MiB of images and PDFs in a request, beyond its 4 MiB",
    )
    serve.add_argument(
        "--call-workers", metavar="N", help="processes for each worker's model calls; default: 0"
    )
    serve.add_argument(
        "--max-silence", metavar="SECONDS", help="until a worker is taken for dead; default: 10"
    )


def _name(text: str) -> str:
    try:
        return check_part("It", text)
    except InvalidInputError as error:
        raise ArgumentTypeError(str(error)) from None


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        encoding = sys.getfilesystemencoding()
        raise ArgumentTypeError(f"It has bytes that are not {encoding}. Convert it.") from None
    return text


def _day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise ArgumentTypeError("Give a date, such as 2027-01-31.") from None


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError("Give a whole number, 1 or more.")
    return int(text)


def _time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise ArgumentTypeError("Give a time such as 2027-03-01 or 2027-03-01T09:00Z.") from None


def _jobs(text: str) -> int:
    if (jobs := _positive(text)) > _MAX_JOBS:
        raise ArgumentTypeError(f"Give {_MAX_JOBS} or fewer.")
    return jobs


def _add_storage(command: ArgumentParser) -> None:
    command.add_argument("--storage", default="sqlite:///chats.db", metavar="URL", help=_DEFAULT)


def _add_session(command: ArgumentParser) -> None:
    command.add_argument("conversation", type=_name, nargs="?", default="default", help=_DEFAULT)
    _add_storage(command)
    for option, default in _SCOPE.items():
        command.add_argument(option, type=_name, default=default, help=_DEFAULT)


def _add_filters(command: ArgumentParser) -> None:
    _add_storage(command)
    command.add_argument("--tenant", type=_name, help="only this tenant's sessions")
    command.add_argument("--user", type=_name, help="only this user's; it needs --tenant")
