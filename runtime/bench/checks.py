"""Compare replies, prompts and stored history with what each session said and heard. No I/O."""

import math
import secrets
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from runtime import RollingSummary
from runtime.bench.markers import Marker, PromptReport, find_markers, question, words
from runtime.bench.results import Checks

_MAX_EXAMPLES = 10
_MEMORY = RollingSummary()


@dataclass(slots=True)
class Transcript:
    """The client's own record of a session. Texts are kept as hashes."""

    name: str
    tenant: int
    token: str
    asked: int = 0
    accepted: set[int] = field(default_factory=set)
    replies: dict[int, int] = field(default_factory=dict)


class Checker:
    """`chunks` is the length of a scripted reply, or None if the model is not ours.

    `window` is the size of the agent's `SlidingWindow`, or None if it has the default memory.
    """

    def __init__(
        self,
        message_chars: int,
        chunks: int | None,
        tool_rounds: int = 0,
        window: int | None = None,
    ) -> None:
        self._tool_rounds = tool_rounds
        self._window = window
        self._message_chars = message_chars
        self._chunks = chunks
        self._run = secrets.token_hex(6)
        self.transcripts: dict[str, Transcript] = {}
        self.checks = Checks()

    def open(self, tenant: int) -> Transcript:
        name, token = f"bench-{self._run}-{len(self.transcripts)}", secrets.token_hex(5)
        self.transcripts[token] = Transcript(name, tenant, token)
        return self.transcripts[token]

    def question(self, own: Transcript, turn: int) -> str:
        return question(Marker(own.token, 2 * turn), self._message_chars)

    def reply(self, own: Transcript, text: str, report: PromptReport | None) -> None:
        """Check the reply to the latest question, as it was streamed."""
        turn = own.asked
        where = f"the reply of turn {turn}"
        if self._is_foreign(own, text):
            self._fault("crossed", own, where)
        elif self._chunks is not None:
            if report is None:
                self._fault("lost", own, f"the start of {where}")
            elif report.marker.place != 2 * turn + 1:
                self._fault("out_of_order", own, where)
            else:
                heard = [f" {word}" for word in text.split(" ")[1:]]
                spoken = words(own.token, self._chunks)
                if set(heard) - set(spoken):
                    self._fault("crossed", own, where)
                else:
                    self._compare(own, where, spoken, heard)
                self._prompt(own, report)
        own.replies[turn] = hash(text)

    def _prompt(self, own: Transcript, report: PromptReport) -> None:
        self.checks.prompts += 1
        turn = own.asked
        where = f"the prompt of turn {turn}"
        if report.others:
            self._fault("crossed", own, where)
            return
        # A turn that the client did not see complete may or may not be in the prompt.
        seen = [at for at in report.places if at // 2 in own.replies or at // 2 >= turn]
        said = [at for each in own.replies for at in (2 * each, 2 * each + 1)] + [2 * turn]
        oldest = turn - self._turns_remembered(turn - 1)
        needed = sum(at // 2 >= oldest for at in said)
        if seen == said[-len(seen) :] and self._window is None:
            where += ", which lacks only its oldest turns. If the app means that, give --window"
        self._compare(own, where, said[-max(len(seen), needed) :], seen)

    def _turns_remembered(self, earlier: int) -> int:
        """How many of the latest of `earlier` turns a prompt must hold. No turn is split."""
        size = 2 + 2 * self._tool_rounds
        if self._window is not None:
            return (self._window - 1) // size
        if earlier * size <= _MEMORY.max_messages:
            return earlier
        return min(math.ceil(_MEMORY.keep_messages / size), _MEMORY.max_messages // size)

    def history(self, own: Transcript, messages: Iterable[tuple[str, str]]) -> None:
        """Check the stored roles and texts."""
        self.checks.histories += 1
        turns = {self.question(own, turn): turn for turn in range(1, own.asked + 1)}
        stored: list[tuple[str, int]] = []
        turn = 0
        for role, text in _with_whole_replies(messages):
            if self._is_foreign(own, text) or (role == "user" and text not in turns):
                self._fault("crossed", own, "the stored history")
                return
            if role == "user":
                turn = turns[text]
                if turn in own.accepted:
                    stored.append(("user", turn))
            elif role == "tool":
                # How often a real model calls tools is not known.
                if turn in own.replies and self._chunks is not None:
                    stored.append((role, turn))
            elif turn in own.replies or not turn:
                stored.append((role, hash(text)))
        said: list[tuple[str, int]] = []
        for turn in sorted(own.accepted):
            said.append(("user", turn))
            if turn in own.replies:
                said += [("tool", turn)] * self._tool_rounds
                said.append(("assistant", own.replies[turn]))
        self._compare(own, "the stored history", said, stored)

    def _is_foreign(self, own: Transcript, text: str) -> bool:
        # A real model may garble a marker, so only that of a real session counts.
        tokens = (marker.token for marker in find_markers(text))
        return any(token != own.token and token in self.transcripts for token in tokens)

    def _compare(
        self,
        own: Transcript,
        where: str,
        expected: Sequence[Hashable],
        found: Sequence[Hashable],
    ) -> None:
        if found != expected:
            self._fault(
                "lost" if Counter(expected) - Counter(found) else "out_of_order", own, where
            )

    def _fault(self, kind: str, own: Transcript, where: str) -> None:
        self.checks.faults[kind] += 1
        if len(self.checks.examples) < _MAX_EXAMPLES:
            self.checks.examples.append(f"{kind.replace('_', ' ')}: {own.name}, in {where}")


def _with_whole_replies(messages: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """A reader hears all of a turn's rounds, so move each calling message's text to the reply."""
    before = ""
    for (role, text), (next_role, _) in pairwise([*messages, ("", "")]):
        if role == "assistant" and next_role == "tool":
            before += text
        elif role == "tool":
            yield role, text
        else:
            yield role, before + text if role == "assistant" else text
            before = ""
