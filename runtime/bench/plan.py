"""What a run does, and to what."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit


@dataclass(frozen=True, slots=True)
class Load:
    """Exactly one of `concurrency` and `rate` is set."""

    sessions: int
    turns: int
    tenants: int
    think: float
    message_chars: int
    concurrency: int | None
    rate: float | None

    @property
    def level(self) -> float:
        return self.rate or self.concurrency or 0

    @property
    def unit(self) -> str:
        return "turns a second" if self.rate else "sessions at once"

    def at(self, level: float) -> "Load":
        """Sessions grow with the level, so that each step of a sweep lasts about as long."""
        sessions = max(1, round(self.sessions * level / self.level))
        if self.rate:
            return replace(self, sessions=sessions, rate=level)
        return replace(self, sessions=sessions, concurrency=round(level))


@dataclass(frozen=True, slots=True)
class Script:
    """How the scripted model answers. `faults` is the share of its replies that go wrong.

    Before each reply it calls `tool` in each of `tool_rounds` rounds. With no `tool`, it calls the
    embedded runtime's.
    """

    chunks: int
    delay: float
    chunk_delay: float
    faults: float
    port: int
    tool_rounds: int = 0
    tool: str | None = None
    tool_arguments: str = "{}"


@dataclass(frozen=True, slots=True)
class Embedded:
    """A runtime in this process. With no `storage`, it gets a temporary SQLite file."""

    storage: str | None = field(repr=False)
    max_concurrency: int
    model: str | None
    base_url: str | None = field(repr=False)
    max_tokens: int
    api: str | None = None
    reasoning_effort: str | None = None
    call_workers: int = 0
    headers: Mapping[str, str] = field(default_factory=dict, repr=False, kw_only=True)

    def describe(self) -> dict[str, str]:
        # A URL may hold a password, and results are passed around.
        setup = {
            "Target": "embedded runtime",
            "Storage": (self.storage or "sqlite").partition(":")[0],
            "Model calls at once": str(self.max_concurrency),
        }
        if self.call_workers:
            setup["Call workers"] = str(self.call_workers)
        return setup | ({"Model": self.model} if self.model else {})


@dataclass(frozen=True, slots=True)
class Served:
    """A running `serve`, with a key for each tenant. It is None if `headers` do its job."""

    url: str = field(repr=False)
    keys: tuple[str | None, ...] = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def describe(self) -> dict[str, str]:
        host = urlsplit(self.url).netloc.rpartition("@")[2]
        return {"Target": f"server at {host}", "Model": "the server's own"}


@dataclass(frozen=True, slots=True)
class Sweep:
    """`latency` is the most seconds to the first token, at the 95th percentile."""

    latency: float
    ceiling: float


@dataclass(frozen=True, slots=True)
class Plan:
    load: Load
    target: Embedded | Served
    script: Script | None
    sweep: Sweep | None
    loop: str
    # The size of the agent's `SlidingWindow`, or None for the default memory.
    window: int | None = None

    def describe(self) -> dict[str, str]:
        load, setup = self.load, self.target.describe()
        if script := self.script:
            setup["Model"] = (
                f"scripted: {script.chunks} chunks {script.chunk_delay * 1000:g} ms apart, "
                f"after {script.delay * 1000:g} ms"
            )
            setup["Faults"] = f"{script.faults * 100:g}% of model calls"
            if script.tool_rounds:
                setup["Tool rounds"] = f"{script.tool_rounds} a turn"
        if self.window:
            setup["Window"] = f"{self.window} messages"
        return setup | {
            "Event loop": self.loop,
            "Tenants": str(load.tenants),
            "Turns a session": str(load.turns),
            "Message": f"{load.message_chars} characters",
            "Think time": f"{load.think:g} s",
        }
