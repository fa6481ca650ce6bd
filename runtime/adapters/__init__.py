"""Run an agent of another framework as the body of each turn. Each adapter needs its own extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runtime.adapters.langgraph import LangGraph
    from runtime.adapters.openai_agents import OpenAIAgents
    from runtime.adapters.pydantic_ai import PydanticAI

__all__ = ["LangGraph", "OpenAIAgents", "PydanticAI"]

# The module of each adapter. Its extra has the same name, with hyphens.
_MODULES = {
    "LangGraph": "langgraph",
    "OpenAIAgents": "openai_agents",
    "PydanticAI": "pydantic_ai",
}


def __getattr__(name: str) -> Any:
    """Import an adapter when it is asked for, so that it needs no other adapter's package."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        extra = _MODULES[name].replace("_", "-")
        raise ImportError(f"{name} needs: pip install 'session-runtime[{extra}]'") from error
    return globals()[name]
