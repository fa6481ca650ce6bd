"""An embedding model that runs in this process."""

import os
from collections.abc import Sequence

import anyio

from runtime.errors import InvalidInputError
from runtime.validation import require_extra
from runtime.values.limits import RateLimit
from runtime.values.model import Connections, Endpoint

_AT_ONCE = 2


class LocalEmbeddings:
    """A sentence model in ONNX: its name on Hugging Face's hub, or its folder.

    Making the first one for a model blocks while it is downloaded and loaded.
    """

    # With this limit, texts wait in the pool, where a user's question goes ahead of indexing.
    rate_limit = RateLimit(max_in_flight=_AT_ONCE)

    def __init__(self, model: str | os.PathLike[str]) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model).strip():
            raise InvalidInputError("Pass a folder, or a name such as 'Xenova/all-MiniLM-L6-v2'.")
        if os.path.isabs(model) and not os.path.isdir(model):
            raise InvalidInputError(f"There is no folder {os.fspath(model)}.")
        require_extra("local-embeddings", "onnxruntime", "tokenizers", "huggingface_hub", "numpy")
        # onnxruntime reads this variable when it is first imported.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        from runtime.models.local.onnx_encoder import load

        self.endpoint = Endpoint("local", os.fspath(model))
        self._encoder = load(self.endpoint.model, max((os.cpu_count() or 1) // _AT_ONCE, 1))

    def __repr__(self) -> str:
        return f"LocalEmbeddings({self.endpoint.model!r})"

    async def embed(self, texts: Sequence[str], connections: Connections) -> list[bytes]:
        """Return a vector of little-endian float32 for each text, computed on a thread."""
        # The pool already bounds these threads. With anyio's default limiter they would also wait
        # behind the application's threads.
        limiter = anyio.CapacityLimiter(1)
        return [
            await anyio.to_thread.run_sync(self._encoder.encode, text, limiter=limiter)
            for text in texts
        ]
