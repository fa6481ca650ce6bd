"""How a front end's request is read: strictly, but only the parts that are used."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from runtime.server.errors import FieldError


class Shape(BaseModel):
    """Unknown fields are passed over, since apps and later versions add their own."""

    model_config = ConfigDict(strict=True)


class ClientTool(Shape):
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
_S = TypeVar("_S", bound=Shape)


def read(shape: type[_S], value: object, where: str) -> _S:
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        fault = error.errors()[0]
        raise FieldError(".".join(map(str, (where, *fault["loc"]))), f"{fault['msg']}.") from None
