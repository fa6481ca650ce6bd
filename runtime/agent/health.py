"""Which models of a `Fallback` are being skipped."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from runtime.errors import ErrorKind, ModelError
from runtime.values.fallback import Fallback
from runtime.values.model import Endpoint, Model

# The errors after which a `Fallback` tries its next model.
OUTAGES = {ErrorKind.UNAVAILABLE, ErrorKind.TIMEOUT, ErrorKind.RATE_LIMIT, ErrorKind.QUOTA}
_MAX_ENDPOINTS = 10_000


@dataclass(slots=True)
class _FailureRecord:
    failures: int = 0
    skip_until: float | None = None


class EndpointHealth:
    """Counts the outages of each endpoint since its last success.

    They are kept by endpoint and not by model, since an agent factory makes new models for each
    turn.
    """

    def __init__(self) -> None:
        self._records: OrderedDict[Endpoint, _FailureRecord] = OrderedDict()

    def rank(self, fallback: Fallback, now: float) -> tuple[Sequence[Model], Sequence[Model]]:
        """Return the available models, and the skipped ones, which are a last resort.

        If all are being skipped, all count as available.
        """
        available: list[Model] = []
        skipped: list[Model] = []
        for model in fallback.models:
            record = self._records.get(model.endpoint)
            if record is None or record.skip_until is None:
                available.append(model)
            elif record.skip_until <= now:
                if not available:
                    # This call tests whether the model is back. Others skip it meanwhile.
                    record.skip_until = now + fallback.skip_seconds
                available.append(model)
            else:
                skipped.append(model)
        return (available, skipped) if available else (skipped, ())

    def failed(self, fallback: Fallback, model: Model, error: ModelError, now: float) -> bool:
        """Record an outage, and return whether the model is now being skipped."""
        record = self._records.setdefault(model.endpoint, _FailureRecord())
        self._records.move_to_end(model.endpoint)
        if len(self._records) > _MAX_ENDPOINTS:
            self._records.popitem(last=False)
        record.failures += 1
        if error.kind is ErrorKind.RATE_LIMIT:
            # The pool has paused the endpoint, so a call sent there would only wait.
            record.skip_until = now + (error.retry_after or fallback.skip_seconds)
        elif record.failures >= fallback.skip_after:
            record.skip_until = now + fallback.skip_seconds
        return record.skip_until is not None and record.skip_until > now

    def succeeded(self, model: Model) -> None:
        """Forget the model's outages."""
        self._records.pop(model.endpoint, None)
