"""Who is compared, and the environment that each runs in."""

import subprocess
import sys
import venv
from dataclasses import dataclass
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
    storage: str | None
    """Where the history is kept. Without it, each question goes alone."""
    packages: tuple[str, ...]
    """Their versions are recorded. A peer's environment is made from them."""
    is_peer: bool = False
    fast: bool = False
    loop: str | None = None
    """In place of `--loop`."""


def _peer(label, client, storage, *packages):
    return Contender(label, client, storage, (*packages, "openai[aiohttp]"), is_peer=True)


_PLAIN = ("session-runtime", "anyio", "httpx")
CONTENDERS = {
    "aiohttp": Contender("Bare aiohttp", "bare", None, ("aiohttp",)),
    "fast": Contender("session-runtime[fast]", "ours", "SQLite", (*_PLAIN, "httptools"), fast=True),
    "plain": Contender("session-runtime", "ours", "SQLite", _PLAIN),
    "trio": Contender("session-runtime on trio", "ours", "SQLite", (*_PLAIN, "trio"), loop="trio"),
    "langgraph": _peer(
        "LangGraph",
        "on_langgraph",
        "SQLite",
        "langgraph",
        "langgraph-checkpoint-sqlite",
        "langchain-openai",
    ),
    "openai-agents": _peer("OpenAI Agents SDK", "on_openai_agents", "SQLite", "openai-agents"),
    "pydantic-ai": _peer("Pydantic AI", "on_pydantic_ai", "memory", "pydantic-ai-slim[openai]"),
}


def python_of(name, loop):
    """Give a contender's interpreter. A peer's environment is made when it is first needed."""
    contender = CONTENDERS[name]
    if not contender.is_peer:
        return sys.executable
    wanted = [*contender.packages, *(["uvloop"] if loop == "uvloop" else [])]
    return environment(name, contender.label, wanted)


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
