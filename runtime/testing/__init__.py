"""Scripted models for tests: one in the process, and one behind a server on loopback."""

from runtime.testing.faults import Cut, EndEarly, HttpError, PlainJson, Stall
from runtime.testing.model import ScriptedModel
from runtime.testing.script import Thought
from runtime.testing.server import ScriptedServer
from runtime.testing.strict import prompt_faults
from runtime.values.messages import ToolCall

__all__ = [
    "Cut",
    "EndEarly",
    "HttpError",
    "PlainJson",
    "ScriptedModel",
    "ScriptedServer",
    "Stall",
    "Thought",
    "ToolCall",
    "prompt_faults",
]
