"""The base of settings that users write."""

from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, ValidationError

from runtime.values.errors import InvalidInputError


def describe(error: ValidationError) -> str:
    """Name each wrong field and its fault. Values are left out, since one may be a secret."""
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"].rstrip(".")]))
        for fault in error.errors()
    )


class Settings(BaseModel):
    """Frozen, validated fields. A wrong or unknown one raises `InvalidInputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    if not TYPE_CHECKING:  # Type checkers keep the signature made from the fields.

        def __init__(self, **fields: Any) -> None:
            try:
                super().__init__(**fields)
            except ValidationError as error:
                raise InvalidInputError(f"{type(self).__name__}: {describe(error)}.") from None
