"""An ordered list of models, usable wherever one model is."""

import zlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from runtime.errors import InvalidInputError
from runtime.validation import check_count
from runtime.values.model import Model


@dataclass(frozen=True, slots=True)
class Fallback:
    """Try the next model when one is unavailable, times out, is rate-limited or is out of quota.

    One that has failed `skip_after` times in a row is skipped for `skip_seconds`.
    """

    models: Sequence[Model]
    _: KW_ONLY
    skip_after: int = 3
    skip_seconds: float = 30.0

    def __post_init__(self) -> None:
        models = self.models
        if not (isinstance(models, list | tuple) and models and all(map(_is_model, models))):
            raise InvalidInputError(
                "A Fallback takes a flat list of models, the first choice first."
            )
        check_count("skip_after", self.skip_after or 0, 1)
        if not (isinstance(self.skip_seconds, int | float) and self.skip_seconds >= 0):
            raise InvalidInputError("skip_seconds must be a number of 0 or more.")
        object.__setattr__(self, "models", tuple(models))

    @property
    def max_tokens(self) -> int | None:
        """The largest cap on a reply among the models, or None if none of them has one."""
        return max(model.max_tokens or 0 for model in self.models) or None


def name_of(model: Model | Fallback) -> str:
    """Return a short hash of where calls go, which is the same in every process."""
    models = model.models if isinstance(model, Fallback) else (model,)
    names = " ".join(f"{each.endpoint.base_url} {each.endpoint.model}" for each in models)
    return f"{zlib.crc32(names.encode(errors='replace')):08x}"


def _is_model(model: object) -> bool:
    return hasattr(model, "render") and hasattr(model, "run")


def check_model(model: object) -> None:
    if not (isinstance(model, Fallback) or _is_model(model)):
        raise InvalidInputError("model must be a model object, such as OpenAIChat('name').")
