"""Check the counts that callers pass."""

from runtime.values.errors import InvalidInputError


def check_count(name: str, value: int | None, least: int = 0) -> None:
    """Refuse anything but None or an int of at least `least`."""
    if value is not None and (type(value) is not int or value < least):
        raise InvalidInputError(f"{name} must be an int of {least} or more, not {value!r}.")
