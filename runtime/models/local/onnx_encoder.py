"""Load a sentence model with onnxruntime, and run it. Everything here blocks."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer, Truncation

from runtime.errors import InvalidInputError

# Enough for a passage of English.
_MAX_TOKENS = 256


class Encoder:
    def __init__(self, tokenizer: str, weights: str, threads: int) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._tokenizer = Tokenizer.from_file(tokenizer).compile()
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        outputs = [each.name for each in self._session.get_outputs()]
        self._output = "sentence_embedding" if "sentence_embedding" in outputs else outputs[0]

    def encode(self, text: str) -> bytes:
        """The model's own vector for the whole text if it has one, else the mean of its tokens'."""
        tokens = self._tokenizer.encode(
            text, padding=None, truncation=Truncation(max_length=_MAX_TOKENS)
        )
        known = {
            "input_ids": tokens.ids,
            "attention_mask": tokens.attention_mask,
            "token_type_ids": tokens.type_ids,
        }
        inputs = {name: np.array([known[name]], np.int64) for name in self._inputs}
        ((output,),) = self._session.run([self._output], inputs)
        return bytes(np.atleast_2d(output).mean(axis=0).astype("<f4"))


@lru_cache(maxsize=4)
def load(model: str, threads: int) -> Encoder:
    """Load a model once, even if the application makes a new `Agent` for each turn."""
    try:
        encoder = Encoder(_file(model, "tokenizer.json"), _file(model, "onnx/model.onnx"), threads)
        encoder.encode("A trial.")
    except Exception as error:  # The three libraries share no base exception.
        raise InvalidInputError(
            f"Cannot load the embedding model {model!r}: {error}. Name a folder, or a model on "
            "Hugging Face's hub, that has tokenizer.json and onnx/model.onnx."
        ) from error
    return encoder


def _file(model: str, name: str) -> str:
    if (folder := Path(model).expanduser()).is_dir():
        return str(folder / name if (folder / name).exists() else folder / Path(name).name)
    # A newer revision would give other vectors under the same name.
    cached = try_to_load_from_cache(model, name)
    return cached if isinstance(cached, str) else hf_hub_download(model, name)
