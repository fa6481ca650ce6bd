"""Which models may run in a worker, and the bytes that carry one there.

A worker runs a copy. So a model goes only if a copy is as good as the original, which is so for a
frozen dataclass that holds nothing but data. Whatever else a model holds, such as a key function,
a list of its calls or a client, may matter to the host, and keeps the model on the host's loop.
"""

import dataclasses
import pickle
from enum import Enum

from runtime.values.limits import RateLimit
from runtime.values.model import Model

_MAX_REMEMBERED = 256
_SCALARS = (str, bytes, int, float, bool, type(None), RateLimit)
# multiprocessing gives the script the second name in its children, such as uvicorn's workers.
_SCRIPTS = ("__main__", "__mp_main__")


class ModelPacker:
    """Pickles each model once, however many calls it makes."""

    def __init__(self) -> None:
        # By identity, since equal models can differ in fields that they do not compare. An entry
        # holds its model, so that no other object can take the id.
        self._packed: dict[int, tuple[Model, bytes | None]] = {}
        self._refused: set[type] = set()

    def pack(self, model: Model) -> bytes | None:
        """Return None if the model must run on the loop."""
        if type(model) in self._refused or not _is_frozen_dataclass(type(model)):
            return None
        if (entry := self._packed.get(id(model))) is None:
            if len(self._packed) == _MAX_REMEMBERED:
                del self._packed[next(iter(self._packed))]
            entry = self._packed[id(model)] = model, _pack(model)
        return entry[1]

    def refuse(self, model: Model) -> bool:
        """Keep the models of this class on the loop from now on. Return whether that is news."""
        is_news = type(model) not in self._refused
        self._refused.add(type(model))
        return is_news


def _pack(model: Model) -> bytes | None:
    try:
        hash(model)  # This fails if a field is a list or a dict, which `run` might write to.
        return pickle.dumps(model) if _is_data(model) else None
    except Exception:  # pickle raises errors of many types, as for a class inside a function.
        return None


def _is_data(value: object) -> bool:
    if type(value) in _SCALARS:
        return True
    if isinstance(value, dict):
        return all(map(_is_data, value.items()))
    if isinstance(value, tuple | list | frozenset):
        return all(map(_is_data, value))
    if isinstance(value, Enum):
        return type(value).__module__ not in _SCRIPTS
    return (
        _is_frozen_dataclass(type(value))
        and dataclasses.is_dataclass(value)
        and all(_is_data(getattr(value, field.name)) for field in dataclasses.fields(value))
    )


def _is_frozen_dataclass(kind: type) -> bool:
    # The class itself must say so. A plain subclass of a frozen one can set attributes freely.
    options = vars(kind).get("__dataclass_params__")
    return options is not None and options.frozen and kind.__module__ not in _SCRIPTS
