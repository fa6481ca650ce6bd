"""The options that choose a model, which several commands have."""

from argparse import Namespace, _ActionsContainer
from typing import get_args

from runtime.errors import InvalidInputError
from runtime.models.apis import APIS, model_for
from runtime.models.openai.base import ReasoningEffort
from runtime.values.limits import RateLimit
from runtime.values.model import Model

# The options that mean nothing without --model.
MODEL_OPTIONS = ("base_url", "api", "reasoning_effort")


def add_model(command: _ActionsContainer, *, required: bool) -> None:
    command.add_argument(
        "--model",
        required=required,
        metavar="NAME",
        help="such as gpt-6-luna or claude-haiku-5-5; "
        "its key is read from OPENAI_API_KEY or ANTHROPIC_API_KEY",
    )
    command.add_argument(
        "--api",
        choices=APIS,
        help="the wire format; default: chat; OpenAI's current models are made for responses",
    )
    command.add_argument(
        "--base-url", metavar="URL", help="default: OPENAI_BASE_URL or ANTHROPIC_BASE_URL"
    )
    efforts = get_args(ReasoningEffort)
    command.add_argument(
        "--reasoning-effort", choices=efforts, metavar="EFFORT", help=", ".join(efforts)
    )


def chosen_model(
    args: Namespace, *, max_tokens: int | None = None, rate_limit: RateLimit | None = None
) -> Model:
    return model_for(
        args.api,
        args.model,
        base_url=args.base_url,
        reasoning_effort=args.reasoning_effort,
        max_tokens=max_tokens,
        rate_limit=rate_limit,
    )


def refuse_model_options(args: Namespace) -> None:
    """Raise if an option describes a model, though none was named."""
    for name in MODEL_OPTIONS:
        if getattr(args, name):
            flag = f"--{name.replace('_', '-')}"
            raise InvalidInputError(f"{flag} needs --model. Name the model that the server runs.")
