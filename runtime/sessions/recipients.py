"""Which one of a turn's handles, in any process, is to deliver its reply.

It is the call that began the last attempt. An adoption passes that to the adopter's `on_resume`, if
it has one, and a caller's retry takes it back. Storage records both, so no two handles can match.
A merged turn has no reply of its own to deliver.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

from runtime.sessions.run import TurnRun
from runtime.values.messages import TurnStatus
from runtime.values.records import TurnRecord


@dataclass(slots=True)
class Sender:
    # None while it has begun none.
    attempt: int | None

    @classmethod
    def of(cls, run: TurnRun) -> Self:
        return cls(run.record.attempt)

    def delivers(self, turn: TurnRecord) -> bool:
        return turn.attempt == self.attempt and turn.adopter is None and not _is_merged(turn)


class OnResume(NamedTuple):
    process: int

    def delivers(self, turn: TurnRecord) -> bool:
        return turn.adopter == self.process and not _is_merged(turn)


def _is_merged(turn: TurnRecord) -> bool:
    return turn.status is TurnStatus.MERGED


Recipient = Sender | OnResume
