"""An HTTP API for conversations, to mount in a FastAPI app. It needs the extra `server`."""

try:
    from runtime.server.api import ChatApi
    from runtime.server.console import console_router
    from runtime.server.metrics import Metrics
    from runtime.server.operator import operator_router
    from runtime.server.tracing import Tracing
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"runtime.server needs {error.name}. "
        "Install session-runtime with it: pip install '.[server]' in its folder.",
        name=error.name,
    ) from None
from runtime import Identity, Observation, Observer, Operation, Outcome
from runtime.server.sampling import with_sampling

__all__ = [
    "ChatApi",
    "Identity",
    "Metrics",
    "Observation",
    "Observer",
    "Operation",
    "Outcome",
    "Tracing",
    "console_router",
    "operator_router",
    "with_sampling",
]
