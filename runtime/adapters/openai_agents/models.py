"""The SDK's models, with a slot around each call."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Any

import openai
from agents import Model, ModelProvider, ModelResponse, ModelSettings, ModelTimeoutError, RunConfig
from agents import Usage as SdkUsage
from openai.types.responses import ResponseUsage

from runtime import ModelError, RateLimit, TurnContext, Usage
from runtime.adapters.base import model_error
from runtime.model import Endpoint

MODEL_ERRORS = (openai.APIError, ModelTimeoutError)
_KIND_OF_CODE = {"insufficient_quota": "quota", "context_length_exceeded": "context_length"}
# `Model` has defaults for these, which would hide those of the model inside.
_PASSED_ON = (
    "get_default_model_settings",
    "get_retry_advice",
    "_cleanup_on_run_end",
    "_get_request_settings",
)


class Slots:
    """The slots of one run, and the usage that they have reported. `name` is the adapter's."""

    def __init__(self, turn: TurnContext, rate_limit: RateLimit | None, name: str) -> None:
        self._name = name
        self._turn = turn
        self._rate_limit = rate_limit
        self._reported = Usage()
        self._errors: dict[Exception, ModelError] = {}

    @asynccontextmanager
    async def hold(self, model: Model) -> AsyncIterator[Callable[[Any], None]]:
        """Give a function that reports the call's usage."""
        name = str(getattr(model, "model", type(model).__name__))
        base_url = getattr(getattr(model, "_client", model), "base_url", None)
        endpoint = Endpoint(str(base_url or ""), name)
        async with self._turn.model_slot(endpoint, rate_limit=self._rate_limit) as slot:

            def report(used: SdkUsage | ResponseUsage) -> None:
                slot.report_usage(usage := _to_usage(used))
                self._reported += usage

            try:
                yield report
            except MODEL_ERRORS as error:
                # The slot must hear of a 429, and the SDK's own retries need their own error.
                ours = self._errors[error] = _to_model_error(name, error)
                await slot.__aexit__(ModelError, ours, None)
                raise

    def error_for(self, error: openai.APIError | ModelTimeoutError) -> ModelError:
        """Return our form of the error, which names its model if the call had a slot."""
        return self._errors.get(error) or _to_model_error(self._name, error)

    def report_the_rest(self, used: SdkUsage) -> None:
        """Count the calls of nested agents that had no slot."""
        total, reported = _to_usage(used), self._reported
        inputs = max(total.input_tokens - reported.input_tokens, 0)
        outputs = max(total.output_tokens - reported.output_tokens, 0)
        if inputs or outputs:
            self._turn.report_usage(rest := Usage(inputs, outputs), self._name)
            self._reported += rest


class ModelInSlot(Model):
    def __init__(self, inner: Model, slots: Slots) -> None:
        self._inner = inner
        self._slots = slots
        for name in _PASSED_ON:
            setattr(self, name, getattr(inner, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    async def get_response(self, *args: Any, **options: Any) -> ModelResponse:
        async with self._slots.hold(self._inner) as report:
            response = await self._inner.get_response(*args, **options)
            report(response.usage)
        return response

    async def stream_response(
        self,
        system_instructions: str | None,
        input: Any,
        model_settings: ModelSettings,
        *args: Any,
        **options: Any,
    ) -> AsyncGenerator[Any, None]:
        # By default the SDK asks only OpenAI's own server for a stream's usage.
        if model_settings.include_usage is None:
            model_settings = model_settings.resolve(ModelSettings(include_usage=True))
        async with self._slots.hold(self._inner) as report:
            stream: Any = self._inner.stream_response(
                system_instructions, input, model_settings, *args, **options
            )
            async with aclosing(stream):
                async for event in stream:
                    is_last = event.type in ("response.completed", "response.incomplete")
                    if is_last and event.response.usage:
                        report(event.response.usage)
                    yield event


def with_models(config: RunConfig, wrap: Callable[[Model], Model]) -> RunConfig:
    """Return a copy of `config` whose model, and whose provider's models, are wrapped."""
    return replace(
        config,
        model=wrap(config.model) if isinstance(config.model, Model) else config.model,
        model_provider=_WrappingProvider(config.model_provider, wrap),
    )


class _WrappingProvider(ModelProvider):
    def __init__(self, inner: ModelProvider, wrap: Callable[[Model], Model]) -> None:
        self._inner = inner
        self._wrap = wrap

    def get_model(self, model_name: str | None) -> Model:
        return self._wrap(self._inner.get_model(model_name))


def _to_usage(usage: SdkUsage | ResponseUsage) -> Usage:
    cached = getattr(usage.input_tokens_details, "cached_tokens", None)
    return Usage(usage.input_tokens or 0, usage.output_tokens or 0, cached or 0)


def _to_model_error(name: str, error: openai.APIError | ModelTimeoutError) -> ModelError:
    if isinstance(error, openai.APITimeoutError | ModelTimeoutError):
        return ModelError(f"The call to {name} timed out.", kind="timeout")
    if isinstance(error, openai.APIConnectionError):
        return model_error(name, None)
    if isinstance(error, openai.APIStatusError):
        usual = model_error(name, error.status_code, error.response.headers.get("retry-after"))
    else:
        usual = ModelError(f"The model {name} sent an error in its stream.", kind="unavailable")
    kind = _KIND_OF_CODE.get(str(error.code))
    return ModelError(str(usual), kind=kind, status=usual.status) if kind else usual
