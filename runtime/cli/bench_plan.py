"""From the options of `bench` to a plan."""

import json
import os
import re
from argparse import Namespace
from importlib.util import find_spec

import httpx

from runtime import InvalidInputError
from runtime.bench.plan import Embedded, Load, Plan, Script, Served, Sweep
from runtime.cli.bench_arguments import DEFAULTS
from runtime.cli.model_arguments import MODEL_OPTIONS

_SCRIPT = ("delay", "chunk_delay", "faults", "tool_rounds")
_EXCLUDES = {
    "url": ("storage", "max_concurrency", "call_workers", "model", "tenants"),
    "model": _SCRIPT,
    "rate": ("concurrency", "think"),
}
_NEEDS = {
    **dict.fromkeys(MODEL_OPTIONS, "model"),
    "key": "url",
    "model_port": "url",
    "max_load": "sweep",
    "tool": "url",
    "tool_arguments": "tool",
}
_SWEEP_REACH = 32
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([\t -~]*)", re.ASCII)
_OWN_HEADERS = ("content-length", "content-type", "transfer-encoding", "accept-encoding")


def check_options(args: Namespace) -> None:
    """Refuse an option that would have no effect."""
    given = {name for name, value in vars(args).items() if value is not None}
    if args.json and args.json == args.html:
        raise InvalidInputError("--json and --html name the same file. Give each its own.")
    excludes, needs = dict(_EXCLUDES), dict(_NEEDS)
    excludes["compare"] = tuple(sorted(given - {"compare", "html", "command", "module"}))
    if "url" in given:
        needs |= dict.fromkeys((*_SCRIPT, "chunks", "window"), "model_port")
        if args.tool_rounds and not args.tool:
            raise InvalidInputError(
                "With --url, --tool-rounds needs --tool. Name one of the app's."
            )
        needs["tool"] = "tool_rounds"
    elif "header" in given and "model" not in given:
        raise InvalidInputError("--header needs --url or --model.")
    for name, others in excludes.items():
        for other in others:
            if {name, other} <= given:
                raise InvalidInputError(
                    f"{_flag(other)} has no effect with {_flag(name)}. Drop it."
                )
    for name, other in needs.items():
        if name in given and other not in given:
            raise InvalidInputError(f"{_flag(name)} needs {_flag(other)}.")
    for name in ("url", "model", "storage"):
        if getattr(args, name) == "":
            raise InvalidInputError(f"{_flag(name)} is empty. Give it a value, or drop it.")
    for path in filter(None, (args.json, args.html)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InvalidInputError(f"Cannot write {path}. Name a file in a folder that exists.")


def make_plan(given: Namespace) -> Plan:
    args = Namespace(**{k: DEFAULTS.get(k) if v is None else v for k, v in vars(given).items()})
    if args.loop == "uvloop" and not find_spec("uvloop"):
        raise InvalidInputError("--loop uvloop needs uvloop. Run: pip install uvloop")
    if (args.concurrency or 0) > args.sessions:
        raise InvalidInputError(f"--concurrency is above --sessions, {args.sessions}. Raise that.")
    target: Embedded | Served
    if args.url:
        target = _served(args)
        tenants, is_scripted = len(target.keys), bool(args.model_port)
    else:
        target = Embedded(
            args.storage,
            args.max_concurrency,
            args.model,
            args.base_url,
            args.chunks,
            args.api,
            args.reasoning_effort,
            call_workers=args.call_workers,
            headers=_headers(args),
        )
        tenants, is_scripted = args.tenants, not args.model
    concurrency = None if args.rate else args.concurrency or args.sessions
    load = Load(
        args.sessions, args.turns, tenants, args.think, args.message_chars, concurrency, args.rate
    )
    ceiling = args.max_load or _SWEEP_REACH * load.level
    if ceiling < load.level:
        raise InvalidInputError(f"--max-load is below the sweep's start, {load.level:g}. Raise it.")
    script = Script(
        args.chunks,
        args.delay,
        args.chunk_delay,
        args.faults,
        args.model_port or 0,
        args.tool_rounds,
        args.tool,
        _tool_arguments(args),
    )
    sweep = Sweep(args.sweep, ceiling) if args.sweep else None
    return Plan(load, target, script if is_scripted else None, sweep, args.loop, args.window)


def _tool_arguments(args: Namespace) -> str:
    text = "{}" if args.tool_arguments is None else args.tool_arguments
    try:
        if isinstance(json.loads(text), dict):
            return text
    except (ValueError, RecursionError):
        pass
    raise InvalidInputError('--tool-arguments must be a JSON object, such as {"order": 42}.')


def _headers(args: Namespace) -> dict[str, str]:
    """A header can hold a secret, so no error quotes its value."""
    headers: dict[str, str] = {}
    for number, text in enumerate(args.header or (), 1):
        if (found := _HEADER.fullmatch(text)) is None:
            raise InvalidInputError(f"--header {number} must be one ASCII line, 'Name: value'.")
        name = found[1].lower()
        if name in _OWN_HEADERS:
            raise InvalidInputError(f"--header cannot set {name}. Leave it out.")
        if name in headers:
            raise InvalidInputError(f"--header sets {name} twice. Give it once.")
        headers[name] = found[2].strip()
    return headers


def _served(args: Namespace) -> Served:
    try:
        url = httpx.URL(args.url)
        is_usable = url.scheme in ("http", "https") and url.host and (url.port or 0) <= 65535
    except httpx.InvalidURL:
        is_usable = False
    if not is_usable:
        raise InvalidInputError("--url must be like http://127.0.0.1:8000.")
    listed = os.environ.get("SESSION_RUNTIME_BENCH_KEY", "").replace(",", " ").split()
    keys, headers = tuple(args.key or listed), _headers(args)
    if not keys and not headers:
        raise InvalidInputError("--url needs a --key for each tenant, or a --header that signs in.")
    if keys and "authorization" in headers:
        raise InvalidInputError("A key is sent as the Authorization header. Give only one of them.")
    if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise InvalidInputError("A key is ASCII with no space. Check each --key.")
    return Served(args.url, keys or (None,), headers)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
