"""A checkpointer for one turn, which stores with `TurnContext.keep`.

It holds the latest checkpoint of the graph and of each subgraph, with the writes of their finished
tasks. A record has only the channels that changed since the record before it.

A checkpoint is committed if a node has finished and another is about to start. So a graph of one
node stores none, and the model's message is stored before any of its tools runs.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    empty_checkpoint,
)
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, TASKS
from langgraph.types import Interrupt

from runtime import TurnContext
from runtime.adapters.langgraph.codec import Codec
from runtime.adapters.langgraph.messages import messages_in

_RECORD = "langgraph_checkpoint"
_ROOT = ""
# The channels whose update starts a node, and the one that takes the result of a `@task`.
_TRIGGERS = ("branch:", "join:", TASKS)
_RETURN = "__return__"


@dataclass
class _Namespace:
    """The graph or one run of a subgraph, as JSON. `writes` is by checkpoint and then by task."""

    id: str = ""
    head: Any = None
    values: dict[str, Any] = field(default_factory=dict)
    writes: dict[str, dict[str, Any]] = field(default_factory=dict)


class TurnSaver(BaseCheckpointSaver[int]):
    """`on_step` is given the state's messages after each step, before the next can start."""

    def __init__(
        self,
        turn: TurnContext,
        codec: Codec,
        on_step: Callable[[Sequence[BaseMessage]], Awaitable[None]],
    ) -> None:
        super().__init__()
        self._turn = turn
        self._codec = codec
        self._on_step = on_step
        self._latest: dict[str, _Namespace] = {}
        self._kept: dict[str, _Namespace] = {}
        # The channels' own values in this run, the namespace that moved last at the end.
        self._live: dict[str, dict[str, Any]] = {}
        # An interrupt is stored only with its wait, so that no answer can reach a later question.
        self._interrupted: list[tuple[RunnableConfig, Sequence[tuple[str, Any]], str]] = []

    def begin(self, state: dict[str, Any]) -> None:
        """Start the turn's thread from `state`, and void any earlier attempt's checkpoints."""
        if self._turn.kept(_RECORD):
            self._turn.keep(_RECORD, None)
        checkpoint = empty_checkpoint()
        checkpoint["channel_values"] = state
        checkpoint["channel_versions"] = dict.fromkeys(state, 1)
        self._take(_ROOT, checkpoint, {"step": -2})

    def restore(self) -> bool:
        """Load an earlier attempt's checkpoints, and return whether there are any."""
        for record in self._turn.kept(_RECORD):
            if record is None:
                self._kept.clear()
                continue
            space = self._kept.setdefault(record["ns"], _Namespace())
            if "head" in record:
                values = space.values | record["changed"]
                space.id, space.head, space.writes = record["id"], record["head"], {}
                space.values = {k: v for k, v in values.items() if v is not None}
            space.writes.setdefault(space.id, {}).update(record["writes"])
        self._latest = {name: _as_kept(space) for name, space in self._kept.items()}
        return _ROOT in self._latest

    def values(self) -> dict[str, Any]:
        return self._live[_ROOT]

    def latest_messages(self) -> list[BaseMessage]:
        return [each for values in self._live.values() for each in messages_in(values)]

    def pending_interrupts(self) -> set[str]:
        writes = self._writes_of(self._latest[_ROOT])
        return {each.id for _, channel, value in writes if channel == INTERRUPT for each in value}

    def keep_interrupts(self) -> list[Interrupt]:
        """Return the interrupts that stopped the run, and keep all that resuming them needs."""
        raised: dict[str, Interrupt] = {}
        for config, writes, task_id in self._interrupted:
            self._add_writes(config, writes, task_id)
            if _namespace_of(config) == _ROOT:
                raised |= {each.id: each for each in dict(writes)[INTERRUPT]}
        if raised:
            self._keep()
        return list(raised.values())

    async def flush(self) -> None:
        self._keep()
        await self._turn.flush()

    def _keep(self) -> None:
        for name, space in self._latest.items():
            if space.head is None:
                continue
            kept, record = self._kept.get(name, _Namespace()), dict[str, Any]()
            if space.id != kept.id:
                changed = {k: v for k, v in space.values.items() if kept.values.get(k) != v}
                changed |= dict.fromkeys(kept.values.keys() - space.values.keys())
                record = {"id": space.id, "head": space.head, "changed": changed}
            before = kept.writes.get(space.id, {})
            writes = {k: v for k, v in space.writes.get(space.id, {}).items() if before.get(k) != v}
            if record or writes:
                self._codec.keep(_RECORD, {"ns": name, **record, "writes": writes})
                self._kept[name] = _as_kept(space)

    def _take(self, name: str, checkpoint: Checkpoint, metadata: CheckpointMetadata) -> None:
        space, values = self._latest.setdefault(name, _Namespace()), checkpoint["channel_values"]
        space.values = {k: self._codec.dump(v, f"The state's {k!r}") for k, v in values.items()}
        head = [{**checkpoint, "channel_values": {}}, dict(metadata)]
        space.writes.pop(space.id, None)
        space.id, space.head = checkpoint["id"], self._codec.dump_whole(head, "A checkpoint")

    def _add_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str
    ) -> None:
        space = self._latest.setdefault(_namespace_of(config), _Namespace())
        tasks = space.writes.setdefault(config["configurable"]["checkpoint_id"], {})
        tasks[task_id] = [[k, self._codec.dump(v, f"The state's {k!r}")] for k, v in writes]

    def _writes_of(self, space: _Namespace) -> list[tuple[str, str, Any]]:
        tasks = space.writes.get(space.id, {})
        return [(task, k, self._codec.load(v)) for task in tasks for k, v in tasks[task]]

    # What LangGraph calls.

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        name = _namespace_of(config)
        if (space := self._latest.get(name)) is None or space.head is None:
            return None
        checkpoint, metadata = self._codec.load_whole(space.head)
        values = {k: self._codec.load(v) for k, v in space.values.items()}
        self._live[name] = checkpoint["channel_values"] = values
        config = _config_of(config, space.id)
        return CheckpointTuple(config, checkpoint, metadata, None, self._writes_of(space))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        name = _namespace_of(config)
        self._live.pop(name, None)
        self._live[name] = checkpoint["channel_values"]
        self._take(name, checkpoint, metadata)
        if metadata["step"] > 0:  # The steps before that only take the input.
            updated = checkpoint["updated_channels"] or ()
            if goes_on := any(channel.startswith(_TRIGGERS) for channel in updated):
                self._keep()
            await self._on_step(messages_in(checkpoint["channel_values"]))
            if goes_on:
                await self._turn.flush()
        return _config_of(config, checkpoint["id"])

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        channels = {channel for channel, _ in writes}
        if INTERRUPT in channels:
            self._interrupted.append((config, writes, task_id))
        elif ERROR not in channels:  # The task will run again, and an error may quote a secret.
            self._add_writes(config, writes, task_id)
            if _RETURN in channels:
                await self.flush()


def _as_kept(space: _Namespace) -> _Namespace:
    writes = {space.id: dict(space.writes.get(space.id, {}))}
    return _Namespace(space.id, space.head, space.values, writes)


def _namespace_of(config: RunnableConfig) -> str:
    return str(config["configurable"].get("checkpoint_ns", _ROOT))


def _config_of(config: RunnableConfig, checkpoint_id: str) -> RunnableConfig:
    names = {"thread_id": config["configurable"]["thread_id"], "checkpoint_id": checkpoint_id}
    return {"configurable": {**names, "checkpoint_ns": _namespace_of(config)}}
