"""The rows that a running turn adds, and the text that readers see before it is a row.

A reader's position names a row, so the text of a message is streamed under the place that its row
will take. That must stay true whatever the body does meanwhile:

- Steps and kept values take no place (see `rows_with_events`), so they can be stored at any time.
- Any other row first stores the text so far as a message of its own.
- Text that comes while such a row is on its way is held back, and begins the next message.
"""

import json
from functools import partial
from typing import Any

from runtime.agent.body import TurnSuspended
from runtime.concurrency.wakeup import Wakeup
from runtime.errors import ClosedError, InvalidInputError, SessionRuntimeError
from runtime.sessions.log import TurnLog, next_place
from runtime.sessions.services import Services
from runtime.sessions.writer import TurnWriter
from runtime.storage.writes import AddStep
from runtime.validation import mend_surrogates, utf8_size
from runtime.values.attachments import Blobs
from runtime.values.keys import SessionKey
from runtime.values.messages import NO_USAGE, PromptMessage, Role
from runtime.values.progress import PLACELESS_NOTES, Note, NoteKind, kept_of
from runtime.values.records import Kept, StoredTurn, TurnRecord, now


class TurnMerged(TurnSuspended):
    """Ends the body of a turn that gives way to a later one."""


class TurnJournal:
    """`earlier` is the turn as stored, if an earlier run got past its question."""

    def __init__(
        self,
        services: Services,
        key: SessionKey,
        record: TurnRecord,
        question: PromptMessage,
        earlier: StoredTurn | None,
        log: TurnLog,
        writer: TurnWriter,
    ) -> None:
        assert record.claim is not None
        self.key = key
        self.log = log
        # The question, and the messages that any attempt has committed.
        self.transcript = [row.content for row in earlier.messages] if earlier else [question]
        self.kept: Kept = kept_of(earlier) if earlier else ()
        # It goes into the next step's commit, or else into the run's last.
        self.unstored_usage = NO_USAGE
        # The turn's rows, counting those that are on their way.
        self.size = record.size
        # Why the body must end, once it must.
        self.stop: Exception | None = None
        self.is_handing_over = False
        # Whether a later turn is to make the next model call, in place of this one.
        self.gives_way = record.merged_into is not None
        # The steps and tool calls that have started and not finished.
        self.running = 0
        self._services = services
        self._writer = writer
        self._claim = record.claim
        self._attempt = record.attempt
        self._place = next_place(earlier) if earlier else record.size
        self._is_message_begun = False
        self._rows_on_their_way = 0
        # Pieces of text, each with whether it is reasoning.
        self._held: list[tuple[str, bool]] = []
        self._stored_values = len(self.kept)
        self._private_room = services.limits.max_reply_bytes
        self._nothing_runs = Wakeup()

    def check_open(self) -> None:
        self._services.check_thread()
        if self.stop is not None:
            raise self.stop

    def close(self) -> None:
        self.stop = ClosedError("The turn's body has ended, so its TurnContext cannot be used.")

    def begin_step(self) -> None:
        """Raise if the turn is being handed over, unless that would cut running work short."""
        if self.is_handing_over and not self.running:
            self.stop = self.stop or TurnSuspended()
        self.check_open()

    def give_way_if_asked(self) -> None:
        """Call this before a model call. It cuts short neither running work nor a reply."""
        if self.gives_way and not (self.running or self.log.shown):
            self.stop = self.stop or TurnMerged()
            self.check_open()

    async def wait_if_handing_over(self) -> None:
        """A framework cancels its other calls when one raises, so those must finish first."""
        while self.is_handing_over and self.running:
            await self._nothing_runs.wait()

    def work_ended(self) -> None:
        self.running -= 1
        self._nothing_runs.notify()

    def begin_message(self) -> None:
        self.log.begin(self._attempt, self._place)
        self._is_message_begun = True

    def write(self, piece: str, is_reasoning: bool) -> None:
        self._held.append((mend_surrogates(piece), is_reasoning))
        self.show_held_text()

    def show_held_text(self) -> None:
        if self._rows_on_their_way or not self._held:
            return
        if not self._is_message_begun:
            self.begin_message()
        self.log.call_started()
        held, self._held = self._held, []
        for piece, is_reasoning in held:
            (self.log.reasoning if is_reasoning else self.log.text)(piece)

    def encode_private(self, what: str, value: Any) -> str:
        """Return a kept value or a step's result as JSON, if the turn has room for it."""
        try:
            text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInputError(f"{what} must hold only JSON values: {error}.") from None
        if (size := utf8_size(text := mend_surrogates(text))) > self._private_room:
            raise InvalidInputError(
                f"{what} takes the turn's steps and state past "
                f"{self._services.limits.max_reply_bytes} bytes. "
                "Store less, or raise Limits.max_reply_bytes."
            )
        self._private_room -= size
        return text

    def take_state(self) -> Note | None:
        """Return the note that holds the values which no write has taken yet."""
        if not (new := self.kept[self._stored_values :]):
            return None
        if not self._services.peers.know_format_2:
            return None
        self._stored_values = len(self.kept)
        data: dict[str, list[Any]] = {}
        for name, text in new:
            data.setdefault(name, []).append(json.loads(text))
        return Note(NoteKind.STATE, data)

    @property
    def stored_values(self) -> Kept:
        return self.kept[: self._stored_values]

    async def store_draft(self) -> None:
        """Store the text so far as a message of its own."""
        if (draft := self.log.draft()) is not None:
            await self.add(draft)

    async def add(
        self, message: PromptMessage | None, note: Note | None = None, blobs: Blobs | None = None
    ) -> None:
        """Store a message, a note or both. The write goes ahead even if this call is cancelled.

        An assistant's message must have the text that was written since the last message.
        """
        is_draft = message is not None and message.role is Role.ASSISTANT
        takes_place = message is not None or (note is not None and note.kind not in PLACELESS_NOTES)
        if takes_place and not is_draft and (draft := self.log.draft()) is not None:
            self._submit(draft, None, None, takes_place=True)
        self._submit(message, note, blobs, takes_place=takes_place)
        await self._wait_for_steps()

    async def wait_for_rows(self) -> None:
        """Return once no row is on its way, so that no text is held back."""
        while self._rows_on_their_way:
            await self._wait_for_steps()
        self.show_held_text()

    async def _wait_for_steps(self) -> None:
        try:
            await self._writer.wait_for_steps()
        except SessionRuntimeError as error:
            self.stop = error
            raise
        self.show_held_text()

    def _submit(
        self,
        message: PromptMessage | None,
        note: Note | None,
        blobs: Blobs | None,
        *,
        takes_place: bool,
    ) -> None:
        usage, self.unstored_usage = self.unstored_usage, NO_USAGE
        state = self.take_state()
        step = AddStep(
            self.key, self._claim, self.size, message, usage, now(), note, blobs=blobs, state=state
        )
        self.size += (state is not None) + (message is not None) + (note is not None)
        if not takes_place:
            self._writer.submit_step(step, lambda step: None)
            return
        publish = partial(self._publish, self._place, self._is_message_begun)
        self._place, self._is_message_begun = self.size, False
        self._rows_on_their_way += 1
        # The text is now this step's, and a cancellation must not store it again.
        self.log.seal()
        self._writer.submit_step(step, publish)

    def _publish(self, place: int, was_begun: bool, step: AddStep) -> None:
        self._rows_on_their_way -= 1
        if (message := step.message) is None:
            return
        self.transcript.append(message)
        if was_begun and message.role is Role.ASSISTANT:
            self.log.add_calls(message.tool_calls)
        else:
            self.log.add_message(self._attempt, place, message)
