"""An HTTP API for conversations, to mount in a FastAPI app. It needs the extra `server`."""

try:
    from runtime.server.api import ChatApi
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"runtime.server needs {error.name}. Run: pip install 'session-runtime[server]'",
        name=error.name,
    ) from None
from runtime.server.identity import Identity
from runtime.server.observing import Observation, Observer, Operation, Outcome

__all__ = ["ChatApi", "Identity", "Observation", "Observer", "Operation", "Outcome"]
