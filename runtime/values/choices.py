"""Check an option that is one of a few names."""

from enum import StrEnum
from typing import TypeVar

from runtime.values.errors import InvalidInputError

Choice = TypeVar("Choice", bound=StrEnum)


def check_choice(name: str, value: object, choices: type[Choice]) -> Choice:
    try:
        return choices(value)  # type: ignore[arg-type]
    except ValueError:
        raise InvalidInputError(
            f"{name} must be one of {', '.join(choices)}, not {value!r:.40}."
        ) from None
