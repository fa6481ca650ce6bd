"""The adapter for LangGraph."""

from runtime.adapters.langgraph.adapter import LangGraph

__all__ = ["LangGraph"]
