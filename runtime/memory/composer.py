"""The prompts of one turn."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from runtime.errors import ErrorKind, ModelError
from runtime.memory.attachments import keep_newest
from runtime.memory.budget import TokenBudget, TokenCounter, estimate_tokens, prompt_tokens
from runtime.memory.cleaning import CleanTurn, clean_backwards, well_formed
from runtime.memory.digest import Recap
from runtime.memory.effects import Effects
from runtime.memory.healing import Healing, fit_in_force
from runtime.memory.kinds import Memory
from runtime.memory.prompt import arrange
from runtime.memory.recall import Found, choose, quote
from runtime.memory.speakers import label_speakers
from runtime.memory.window import make_recap, newest_within, room_for_recap, select
from runtime.values.limits import Limits
from runtime.values.messages import NO_REPLY, PromptMessage, Role
from runtime.values.model import Prompt, ToolSpec
from runtime.values.records import Marks, PastTurn

# Of a prompt's tokens, the most that the note of replaced turns' tools may take.
_EFFECTS_SHARE = 0.2


class PromptSettings(NamedTuple):
    """The settings that shape a prompt."""

    memory: Memory
    budget: TokenBudget | None = None
    # The agent's system prompt, the turn's instructions, and those for its output.
    system: Sequence[str | None] = ()
    tools: tuple[ToolSpec, ...] = ()
    reply_cap: int | None = None
    # Tells one model from another. What one has refused says nothing about the other.
    model: str = ""
    # Only those on attachments matter here.
    limits: Limits = Limits()
    output: Mapping[str, Any] | None = None


class Composer:
    """Chooses the window once, so that it holds still through the turn's tool rounds.

    What a turn must drop to fit is dropped for that turn alone, so that one long question costs
    the session nothing.
    """

    def __init__(
        self,
        settings: PromptSettings,
        past: Sequence[PastTurn],
        marks: Marks,
        refused: bool = False,
    ) -> None:
        self._settings = settings
        self._counter = TokenCounter(settings.budget.count if settings.budget else estimate_tokens)
        fit = fit_in_force(past, settings.model)
        self.healing = Healing(fit, settings.model, past[-1].number if past else 0)
        budget = settings.budget
        self._budget = prompt_tokens(budget, settings.reply_cap) if budget else None
        caps = [cap for cap in (self._budget, fit.max_tokens if fit else None) if cap is not None]
        self._effects = ""
        if marks.effects is not None:
            most = min(caps, default=math.inf) * _EFFECTS_SHARE
            self._effects = Effects.load(marks.effects).quote(most, self._counter.text)
        self._room: int | None = None
        room_for_cut = None
        if caps:
            heading = self._heading()
            self._room = min(caps) - heading
            # A cut is permanent, so this turn's own instructions must not count toward one.
            room_for_cut = (
                self._room
                + heading
                - self._counter.heading((*settings.system[:1], self._effects), settings.tools)
            )
        self._current: Sequence[PromptMessage] = ()
        self._offered: tuple[Sequence[Found], int] | None = None
        self.recalled: Sequence[Found] = ()
        self.turns = list(clean_backwards(past, refused))[::-1]
        if fit and fit.skip_through:
            self.turns = [
                CleanTurn(turn.number, (), True) if turn.number <= fit.skip_through else turn
                for turn in self.turns
            ]
        self.window = select(settings.memory, self.turns, marks, self._counter, room_for_cut)
        self.start = self.window.start
        self.recap = self._recap(None if self._room is None else self._recap_room(self._room))

    def shown(self, last_turn: int) -> tuple[int, set[str]]:
        """The first turn that is sent verbatim, and the older texts that are there in full."""
        first = self.turns[self.start].number if self.start < len(self.turns) else last_turn + 1
        return first, {each.text for each in self.recap.quoted if each.text in self.recap.text}

    def offer(self, ranked: Sequence[Found], max_chars: int) -> None:
        """Let the next prompt quote the best of `ranked`, in the room that its history leaves."""
        self._offered = ranked, max_chars

    def compose(self, current: Sequence[PromptMessage]) -> Prompt:
        """`current` is the question, and the turn's tool rounds so far. It is never cut."""
        current = self._make_room_for(current)
        history = [message for turn in self.turns[self.start :] for message in turn.messages]
        system = (*self._settings.system, self._effects, self.recap.text)
        messages = self._as_sent((*history, *current))
        return Prompt(arrange(system, messages), self._settings.tools, output=self._settings.output)

    def by_turn(self, current: Sequence[PromptMessage], number: int) -> list[CleanTurn]:
        """Return what `compose` would, but unmerged, and with no system message."""
        last = CleanTurn(number, self._make_room_for(current))
        turns = [*(_with_reply(turn) for turn in self.turns[self.start :] if turn.messages), last]
        flat = [message for turn in turns for message in turn.messages]
        messages = iter(self._as_sent(flat))
        return [t._replace(messages=tuple(islice(messages, len(t.messages)))) for t in turns]

    def system_for(self, current: Sequence[PromptMessage]) -> str:
        """Return the system message that goes with `by_turn`. It states no output schema."""
        self._make_room_for(current)
        heading = arrange((*self._settings.system[:2], self._effects, self.recap.text), ())
        return heading[0].text if heading else ""

    def text_tokens_for(self, current: Sequence[PromptMessage]) -> int:
        """Count the prompt without its attachments."""
        self._make_room_for(current)
        history = (message for turn in self.turns[self.start :] for message in turn.messages)
        files = sum(ref.tokens for each in (*history, *self._current) for ref in each.attachments)
        return self._fixed_tokens() + self._history_tokens() - files

    def _make_room_for(self, current: Sequence[PromptMessage]) -> Sequence[PromptMessage]:
        """Cut the history to fit, and return what is sent of `current`."""
        current = self._current = keep_newest(well_formed(current), self._settings.limits)
        room = math.inf
        if self._room is not None:
            if self._budget is not None and (over := self._fixed_tokens() - self._budget) > 0:
                raise ModelError(
                    f"This turn is {over} tokens over its budget even with no history. "
                    "Shorten the message, raise the TokenBudget, or lower its reply_tokens.",
                    kind=ErrorKind.CONTEXT_LENGTH,
                )
            room = max(self._room - self._counter.messages(current), 0)
            if self._history_tokens() > room:
                self._fit_history(int(room))
            room -= self._history_tokens()
        if self._offered is not None:
            self.recalled, self._offered = choose(*self._offered, room, self._counter.text), None
        return current

    def _as_sent(self, messages: Sequence[PromptMessage]) -> Sequence[PromptMessage]:
        """`messages` end with the current turn's. What was recalled goes before its question."""
        sent = list(label_speakers(keep_newest(messages, self._settings.limits)))
        if quoted := quote(self.recalled):
            at = len(sent) - len(self._current)
            sent[at] = replace(sent[at], text=quoted + sent[at].text)
        return sent

    def shrink(self, error: ModelError) -> bool:
        """Cut the history of the prompt that got `error`. Return False if that cannot help."""
        shown = self.turns[self.start :]
        has_files = any(message.attachments for turn in shown for message in turn.messages)
        room = self.healing.next_room(
            error, self._history_tokens(), self._fixed_tokens(), has_files
        )
        if room is not None:
            self._fit_history(room)
        return room is not None

    def _heading(self) -> int:
        return self._counter.heading((*self._settings.system, self._effects), self._settings.tools)

    def _fixed_tokens(self) -> int:
        return self._heading() + self._counter.messages(self._current)

    def _tokens(self, turn: CleanTurn) -> int:
        tokens = self._counter.messages(turn.messages)
        if turn.messages and turn.messages[-1].role is Role.TOOL:
            tokens += self._counter.messages([NO_REPLY])
        return tokens

    def _history_tokens(self) -> int:
        added = self._counter.text(self.recap.text) + self._counter.text(quote(self.recalled))
        return sum(map(self._tokens, self.turns[self.start :])) + added

    def _recap_room(self, room: int) -> int:
        return room_for_recap(self._settings.memory, room)

    def _fit_history(self, room: int) -> None:
        self.recalled = ()
        fits = newest_within(self.turns, room - self._recap_room(room), self._tokens)
        self.start = max(self.start, fits)
        self.recap = self._recap(room - sum(map(self._tokens, self.turns[self.start :])))

    def _recap(self, room: int | None) -> Recap:
        older, chars = self.turns[: self.start], sys.maxsize
        while True:
            recap = make_recap(self._settings.memory, older, self.window.summary, chars)
            if room is None or not recap.text or (tokens := self._counter.text(recap.text)) <= room:
                return recap
            chars = int(min(chars, len(recap.text)) * 0.9 * max(room, 0) / max(tokens, 1))


def _with_reply(turn: CleanTurn) -> CleanTurn:
    """Strict providers refuse a user's message straight after a tool's result."""
    is_open = turn.messages[-1].role is Role.TOOL
    return turn._replace(messages=(*turn.messages, NO_REPLY)) if is_open else turn
