"""Who is compared, and the environment that each runs in."""

import subprocess
import sys
import venv
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]

# The clients turn off in code whatever has a switch there.
QUIET = {
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


@dataclass(frozen=True)
class Contender:
    label: str
    client: str
    """A module of `clients`."""
    packages: tuple[str, ...]
    """Their versions are recorded. A peer's environment is made from them."""
    is_peer: bool = False
    options: dict = field(default_factory=dict)
    """For `open_runtime`."""
    loop: str | None = None
    """In place of `--loop`."""
    stream: dict = field(default_factory=dict)
    """Settings in place of the command line's."""
    base: str = "aiohttp"
    """The row that this one is measured against."""


def _ours(label, *packages, **fields):
    return Contender(label, "ours", ("session-runtime", "anyio", *packages), **fields)


def _peer(label, client, *packages):
    return Contender(label, client, (*packages, "openai[aiohttp]"), is_peer=True)


_WORKER = {"call_workers": 1}
_QUICK = {"stream": {"chunk_delay": 0.002}, "base": "quick-aiohttp"}
CONTENDERS = {
    "aiohttp": Contender("Bare aiohttp", "bare", ("aiohttp", "uvloop")),
    "fast": _ours("session-runtime[fast]", "httptools"),
    "worker": _ours("session-runtime, one worker", "httptools", options=_WORKER),
    "trio-worker": _ours(
        "session-runtime, one worker, trio", "httptools", "trio", options=_WORKER, loop="trio"
    ),
    "plain": _ours("session-runtime without fast", "httpx", options={"fast": False}),
    "openai-agents": _peer("OpenAI Agents SDK", "on_openai_agents", "openai-agents"),
    "langgraph": _peer(
        "LangGraph", "on_langgraph", "langgraph", "langgraph-checkpoint-sqlite", "langchain-openai"
    ),
    "pydantic-ai": _peer("Pydantic AI", "on_pydantic_ai", "pydantic-ai-slim[openai]"),
    "dbos-pydantic-ai": _peer(
        "DBOS with Pydantic AI", "on_dbos", "pydantic-ai-slim[openai,dbos]", "dbos"
    ),
    "quick-aiohttp": Contender("Quick stream: bare aiohttp", "bare", ("aiohttp",), **_QUICK),
    "quick": _ours("Quick stream: session-runtime[fast]", "httptools", **_QUICK),
}


def python_of(name):
    """Give a contender's interpreter. A peer's environment is made when it is first needed."""
    contender = CONTENDERS[name]
    if not contender.is_peer:
        return sys.executable
    return environment(name, contender.label, [*contender.packages, "psutil", "uvloop"])


def environment(name, label, wanted):
    """Give the interpreter of a peer's own environment, with the packages that are `wanted`."""
    folder = ROOT / ".venv-peers" / name
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    if not (stamp.exists() and set(wanted) <= set(stamp.read_text().split())):
        print(f"Installing {label} into {folder} ...", file=sys.stderr)
        if not (folder / "bin" / "pip").exists():
            venv.create(folder, with_pip=True, symlinks=True)
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*install, *wanted], check=True, stdout=sys.stderr)
        stamp.write_text("\n".join(wanted))
    return python
