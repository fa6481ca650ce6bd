"""The commands and their options."""

from argparse import ArgumentParser


def parser() -> ArgumentParser:
    root = ArgumentParser(
        prog="session-runtime", description="Isolated, durable, streaming LLM conversations."
    )
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str) -> ArgumentParser:
        return commands.add_parser(name, help=about, description=about)

    demo = command("demo", "Run many sessions at once, and check that nothing crosses or is lost.")
    _add_model(demo, required=False)

    chat = command("chat", "Hold a stored conversation. Ctrl-C cancels a reply; Ctrl-D leaves.")
    chat.add_argument("conversation", nargs="?", default="default", help="default: %(default)s")
    _add_model(chat, required=True)
    chat.add_argument("--system", help="the system prompt")
    for option, default in (
        ("--storage", "sqlite:///chats.db"),
        ("--tenant", "local"),
        ("--user", "me"),
        ("--source", "default"),
    ):
        chat.add_argument(option, default=default, help="default: %(default)s")
    return root


def _add_model(command: ArgumentParser, *, required: bool) -> None:
    command.add_argument(
        "--model", required=required, help="the model's name; its key is read from OPENAI_API_KEY"
    )
    command.add_argument("--base-url", help="an OpenAI-compatible server; default: OPENAI_BASE_URL")
