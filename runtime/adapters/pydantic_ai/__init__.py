"""The adapter for Pydantic AI."""

from runtime.adapters.pydantic_ai.adapter import PydanticAI

__all__ = ["PydanticAI"]
