"""What passes between the SDK's side and the rest, which is imported without the SDK."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ListedTool(NamedTuple):
    name: str
    description: str
    schema: Mapping[str, Any]


class UnavailableError(Exception):
    """The server could not be reached, so nothing ran. The text holds no credential."""


class LostError(Exception):
    """The connection broke after a call may have been sent."""
