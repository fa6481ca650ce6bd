"""Run a scripted server in a process of its own, and print its URL."""

import argparse
import sys
from contextlib import suppress
from importlib.util import find_spec

import anyio

from runtime.errors import InvalidInputError
from runtime.testing import ScriptedServer, Stall
from runtime.testing.script import ScriptPart


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m runtime.testing", description=__doc__)
    add = parser.add_argument
    add("--port", type=int, default=0, help="default: any free port")
    add("--chunks", type=int, help="reply with this many words (default: echo the question)")
    add("--delay", type=float, default=0, help="seconds before the first chunk")
    add("--chunk-delay", type=float, default=0, help="seconds between chunks")
    add("--stall", action="store_true", help="hold each stream open after its --chunks")
    add("--strict", action="store_true", help="refuse what strict providers refuse")
    add("--api-key", help="refuse requests without this key")
    return parser


def _allow_many_sockets() -> None:
    if sys.platform != "win32":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # macOS reports a hard limit that it will not grant.
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def _serve(args: argparse.Namespace) -> None:
    parts: list[ScriptPart] = [" word"] * (args.chunks or 0)
    if args.stall:
        parts.append(Stall())
    async with ScriptedServer(
        None if args.chunks is None and not args.stall else lambda _: parts,
        delay=args.delay,
        chunk_delay=args.chunk_delay,
        api_key=args.api_key,
        port=args.port,
        strict=args.strict,
        record=False,
    ) as server:
        print(server.base_url, flush=True)
        await anyio.sleep_forever()


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    _allow_many_sockets()
    try:
        with suppress(KeyboardInterrupt):
            anyio.run(_serve, args, backend_options={"use_uvloop": bool(find_spec("uvloop"))})
    except (InvalidInputError, OSError, OverflowError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
