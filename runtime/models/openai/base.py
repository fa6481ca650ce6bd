"""What the models of OpenAI's two protocols have in common."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from runtime.models.http_model import HttpModel, ModelOptions
from runtime.models.keys import ApiKey, KeyFunction
from runtime.models.route import Route

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class OpenAIOptions(ModelOptions):
    reasoning_effort: ReasoningEffort | None


@dataclass(frozen=True, repr=False, kw_only=True)
class OpenAIModel(HttpModel):
    reasoning_effort: ReasoningEffort | None = None


def openai_route(
    base_url: str | None,
    path: str,
    api_key: str | KeyFunction | None,
    extra_headers: Mapping[str, str] | None,
) -> Route:
    """Return the route, with the address and the key from the environment if they are None."""
    if base_url is None:
        base_url = os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
    return Route.build(base_url, path, extra_headers or {}, ApiKey.openai(api_key))
