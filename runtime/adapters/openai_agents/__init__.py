"""The adapter for the OpenAI Agents SDK."""

from runtime.adapters.openai_agents.adapter import OpenAIAgents

__all__ = ["OpenAIAgents"]
