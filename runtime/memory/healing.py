"""How a prompt shrinks after its server has refused it, and what later turns keep of that.

The cause is not known for sure. The prompt may have been too long, or its history may hold
something that the server will not take. So the history is halved a few times, and then left out.
What worked is stored with the turn as a `Fit`, and each later turn that uses it stores it again.
"""

from collections.abc import Sequence

from runtime.errors import ErrorKind, ModelError
from runtime.values.records import Fit, PastTurn

# The last of these tries sends no history.
MAX_SHRINKS = 4
# About 2,000 characters. A smaller history is not too long for any server.
SMALL_HISTORY_TOKENS = 600
# A fit is dropped after this many turns, in case the refusal was chance or the server has changed.
FIT_TURNS = 50


def fit_in_force(past: Sequence[PastTurn], model: str) -> Fit | None:
    for turn in reversed(past):
        if (fit := turn.fit) is not None:
            return fit if fit.model == model and past[-1].number < fit.turn + FIT_TURNS else None
    return None


class Healing:
    """The tries of one turn. `fit` is what the turn should store."""

    def __init__(self, fit: Fit | None, model: str, last_turn: int) -> None:
        self.fit = fit
        self._blank = Fit(model, last_turn)
        self._tries = 0
        self._untried: Fit | None = None

    def next_room(
        self, error: ModelError, history: int, rest: int, has_files: bool = False
    ) -> int | None:
        """Return the tokens of history to try next, or None to give up.

        The refused prompt had `history` tokens of history, and `rest` tokens that cannot be cut.
        `has_files` is whether that history had attachments, which some models refuse at any size.
        """
        is_overflow = error.kind is ErrorKind.CONTEXT_LENGTH
        is_small = history < SMALL_HISTORY_TOKENS
        if not history or not error.may_be_history:
            return None
        # A history that is small only because we cut it is still a suspect.
        if is_small and not (is_overflow or self._tries or self.fit or has_files):
            return None
        self._tries += 1
        if is_small and not is_overflow and rest < SMALL_HISTORY_TOKENS + history:
            # Not the size, then, but something that was said.
            self._untried = self._blank._replace(skip_through=self._blank.turn)
            return 0
        skipped = self.fit.skip_through if self.fit else 0
        self._untried = self._blank._replace(max_tokens=rest + history // 2, skip_through=skipped)
        goes_on = self._tries < MAX_SHRINKS and (is_overflow or not is_small)
        return history // 2 if goes_on else 0

    def succeeded(self) -> None:
        self.fit, self._untried = self._untried or self.fit, None
