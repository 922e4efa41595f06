"""The one error that the contract raises."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

Shape = TypeVar("Shape", bound=BaseModel)


class Refusal(Exception):
    """The contract refused a call, and wrote nothing. `reason` is a stable code; the message is for people."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def parse(shape: type[Shape], value: Any) -> Shape:
    """Validate `value` as a `shape`. Raises a `Refusal` that names the first bad field."""
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False, include_context=False)[0]
        place = ".".join(map(str, first["loc"]))[:100] or "the value"
        raise Refusal("malformed", f"{place!r}: {first['msg']}") from None
