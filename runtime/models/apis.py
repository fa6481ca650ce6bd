"""Choose a model by the name of its wire format, as a flag or a settings file does."""

from typing import Any

from runtime.errors import InvalidInputError
from runtime.models.anthropic.model import AnthropicMessages
from runtime.models.openai.model import OpenAIChat
from runtime.models.responses.model import OpenAIResponses
from runtime.values.model import Model

APIS = {"chat": OpenAIChat, "responses": OpenAIResponses, "anthropic": AnthropicMessages}


def model_for(api: str | None, name: str, **options: Any) -> Model:
    """Return the model for a wire format that is named in settings.

    Args:
        api: "chat" or None for `OpenAIChat`, "responses" for `OpenAIResponses`, and "anthropic"
            for `AnthropicMessages`.
        name: The model's name on its server.
        options: That model's options. One that is None keeps its default.

    Raises:
        InvalidInputError: `api` is unknown, or an option has a wrong value.
    """
    if api is not None and api not in APIS:
        raise InvalidInputError(f"api must be one of {', '.join(APIS)}.")
    given = {option: value for option, value in options.items() if value is not None}
    if api == "anthropic" and "reasoning_effort" in given:
        raise InvalidInputError("A reasoning effort is only for the APIs chat and responses.")
    model: Model = APIS[api or "chat"](name, **given)
    return model
