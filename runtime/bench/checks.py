"""Compare replies, prompts and stored history with what each session said and heard. No I/O."""

import secrets
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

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
    """`chunks` is the length of a scripted reply, or None if the model is not ours."""

    def __init__(self, message_chars: int, chunks: int | None) -> None:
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
        if len(said) > _MEMORY.max_messages:
            said = said[-max(len(seen), _MEMORY.keep_messages) :]
        self._compare(own, where, said, seen)

    def history(self, own: Transcript, messages: Iterable[tuple[str, str]]) -> None:
        """Check the stored roles and texts."""
        self.checks.histories += 1
        turns = {self.question(own, turn): turn for turn in range(1, own.asked + 1)}
        stored: list[tuple[str, int]] = []
        turn = 0
        for role, text in messages:
            if self._is_foreign(own, text) or (role == "user" and text not in turns):
                self._fault("crossed", own, "the stored history")
                return
            if role == "user":
                turn = turns[text]
                if turn in own.accepted:
                    stored.append(("user", turn))
            elif turn in own.replies or not turn:
                stored.append((role, hash(text)))
        said: list[tuple[str, int]] = []
        for turn in sorted(own.accepted):
            said.append(("user", turn))
            if turn in own.replies:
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
            self._fault("lost" if set(expected) - set(found) else "out_of_order", own, where)

    def _fault(self, kind: str, own: Transcript, where: str) -> None:
        self.checks.faults[kind] += 1
        if len(self.checks.examples) < _MAX_EXAMPLES:
            self.checks.examples.append(f"{kind.replace('_', ' ')}: {own.name}, in {where}")
