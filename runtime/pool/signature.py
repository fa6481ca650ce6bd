"""Check a task's arguments and result against its annotations, and serialize them."""

import inspect
import pickle
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from runtime.errors import InvalidInputError

_CONFIG = ConfigDict(arbitrary_types_allowed=True)


class TaskSignature:
    """The checks for one task function. Values are checked strictly, and never converted."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = function.__name__
        self._signature = inspect.signature(function)
        names = inspect.unwrap(function).__globals__
        self._checks = {
            name: _check_for(parameter.annotation, names)
            for name, parameter in self._signature.parameters.items()
        }
        self._checks["return"] = _check_for(self._signature.return_annotation, names)

    def pack_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bytes:
        """Check the arguments of a call, and return them pickled."""
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidInputError(f"{self._name}(): {error}.") from None
        for name, value in given.items():
            kind = self._signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                value = value.values()
            elif kind is not inspect.Parameter.VAR_POSITIONAL:
                value = (value,)
            for each in value:
                self._check(name, each, f"The argument {name!r} of {self._name}()")
        try:
            return pack((args, kwargs), f"An argument of {self._name}()")
        except InvalidInputError:
            for name, value in given.items():
                pack(value, f"The argument {name!r} of {self._name}()")
            raise

    def pack_result(self, value: object) -> bytes:
        """Check a result, and return it pickled."""
        what = f"The result of {self._name}()"
        self._check("return", value, what)
        return pack(value, what)

    def _check(self, name: str, value: object, what: str) -> None:
        if (check := self._checks[name]) is None:
            return
        try:
            check.validate_python((value,), strict=True)
            return
        except ValidationError as error:
            fault = error.errors()[0]
        # Raise outside the `except`. Otherwise pydantic's error, which holds the value, would be
        # attached as the context.
        where = "".join(f"[{part!r}]" for part in fault["loc"][1:])
        raise InvalidInputError(
            f"{what} does not match its annotation{where and ' at ' + where}: {fault['msg']}, "
            f"not {type(fault['input']).__name__}. Change the value or the annotation."
        )


def pack(value: object, what: str) -> bytes:
    """Pickle a value, or raise an `InvalidInputError` that calls it `what`."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise InvalidInputError(
            f"{what} cannot be serialized: {error}. Pass plain data, such as an id or a path, "
            "and open files, locks and connections where they are used."
        ) from None


def _check_for(annotation: Any, names: dict[str, Any]) -> TypeAdapter[Any] | None:
    if annotation is inspect.Signature.empty:
        return None
    try:
        holder = SimpleNamespace(__annotations__={"value": annotation})
        hint = get_type_hints(holder, names, include_extras=True)["value"]
        # In a tuple, since pydantic takes no config for a bare dataclass or model.
        return TypeAdapter(tuple[hint], config=_CONFIG)  # type: ignore[valid-type]
    except Exception:
        # Leave it to the type checker. It may be a protocol, or imported under TYPE_CHECKING.
        return None
