"""Which models of a `Fallback` are being skipped."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from runtime.errors import ErrorKind, ModelError
from runtime.values.fallback import Fallback
from runtime.values.model import Endpoint, Model

OUTAGES = {ErrorKind.UNAVAILABLE, ErrorKind.TIMEOUT, ErrorKind.RATE_LIMIT, ErrorKind.QUOTA}
_MAX_ENDPOINTS = 10_000


@dataclass(slots=True)
class _Trouble:
    failures: int = 0
    skip_until: float | None = None


class Health:
    """Kept by endpoint, since a factory makes new model objects for each turn."""

    def __init__(self) -> None:
        self._troubles: OrderedDict[Endpoint, _Trouble] = OrderedDict()

    def rank(self, fallback: Fallback, now: float) -> tuple[Sequence[Model], Sequence[Model]]:
        """Return the models to try, and the skipped ones, which are a last resort."""
        fit: list[Model] = []
        skipped: list[Model] = []
        for model in fallback.models:
            trouble = self._troubles.get(model.endpoint)
            if trouble is None or trouble.skip_until is None:
                fit.append(model)
            elif trouble.skip_until <= now:
                if not fit:  # This call probes it, and the others wait for the answer.
                    trouble.skip_until = now + fallback.skip_seconds
                fit.append(model)
            else:
                skipped.append(model)
        return (fit, skipped) if fit else (skipped, ())

    def failed(self, fallback: Fallback, model: Model, error: ModelError, now: float) -> bool:
        """Return whether the model is now skipped."""
        trouble = self._troubles.setdefault(model.endpoint, _Trouble())
        self._troubles.move_to_end(model.endpoint)
        if len(self._troubles) > _MAX_ENDPOINTS:
            self._troubles.popitem(last=False)
        trouble.failures += 1
        if error.kind is ErrorKind.RATE_LIMIT:
            # The pool has paused the endpoint, so a call sent there would only wait.
            trouble.skip_until = now + (error.retry_after or fallback.skip_seconds)
        elif trouble.failures >= fallback.skip_after:
            trouble.skip_until = now + fallback.skip_seconds
        return trouble.skip_until is not None and trouble.skip_until > now

    def succeeded(self, model: Model) -> None:
        self._troubles.pop(model.endpoint, None)
