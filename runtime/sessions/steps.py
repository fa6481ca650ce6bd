"""A handler's steps: work that is recorded before it starts, and whose result is stored."""

import inspect
import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic_core import to_json

from runtime.errors import ConflictError, InvalidInputError, OutcomeUnknownError
from runtime.sessions.journal import TurnJournal
from runtime.sessions.services import Services
from runtime.values.progress import Note, NoteKind
from runtime.values.records import StoredTurn


class TurnSteps:
    """A step has two STEP notes. The first has its `name`, and the second its `result` too."""

    def __init__(
        self, services: Services, journal: TurnJournal, earlier: StoredTurn | None
    ) -> None:
        self._services = services
        self._journal = journal
        notes = earlier.notes if earlier else ()
        self._latest = {n.data.get("name"): n.data for n in notes if n.kind == NoteKind.STEP}
        # The steps that are running or have returned in this run.
        self._taken: set[str] = set()

    async def run(self, name: str, work: partial[Any], repeatable: bool) -> Any:
        if name in self._taken:
            raise InvalidInputError(f"Two steps are named {name!r}. Give each its own name.")
        self._taken.add(name)
        try:
            if "result" in (latest := self._latest.get(name, {})):
                return latest["result"]
            if latest and not repeatable:
                raise OutcomeUnknownError(
                    f"The step {name!r} started and has no result, so it may or may not have taken "
                    "effect. Find out which, or pass repeatable=True if it is safe to run again."
                )
            if inspect.iscoroutinefunction(work):
                return await self._record(name, work, repeatable)
            with self._services.resources.threads.reserve(self._journal.key) as thread:
                await thread.wait(math.inf)
                return await self._record(name, partial(thread.run, work), repeatable)
        except BaseException:
            self._taken.remove(name)
            raise

    async def _record(self, name: str, work: Callable[[], Any], repeatable: bool) -> Any:
        journal = self._journal
        journal.begin_step()
        if not self._services.peers.know_format_2:
            raise ConflictError(
                "A step cannot be recorded while a process of an earlier release uses this "
                "database, so it did not run. Send the turn again when they have all been upgraded."
            )
        journal.running += 1
        try:
            started = self._latest[name] = {"name": name}
            if repeatable:  # If the turn is replaced, later prompts need not mention this step.
                started["repeatable"] = True
            await journal.add(None, Note(NoteKind.STEP, started))
            value = await work()
            # A sync function, such as a lambda, can return a coroutine.
            value = await value if inspect.isawaitable(value) else value
            text = journal.encode_private(f"The result of step {name!r}", _to_json_values(value))
            await journal.add(None, Note(NoteKind.STEP, {"name": name, "result": json.loads(text)}))
        finally:
            journal.work_ended()
        # Every attempt gets the same, and none can change what is being stored.
        return json.loads(text)


def _to_json_values(value: Any) -> Any:
    try:
        return json.loads(to_json(value, inf_nan_mode="null"))
    except ValueError:
        return value  # `encode_private` says what is wrong with it.
