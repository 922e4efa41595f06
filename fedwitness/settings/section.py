"""Validates a section of settings, and words its problems for the user."""

import re
from typing import Any, ClassVar, Self, get_args

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, ValidatorFunctionWrapHandler, field_validator

from ..errors import BadSetting, suggestion

_SWITCH = TypeAdapter(bool)


def as_switch(value: Any) -> bool | None:
    """Return a value that is written as on or off, and else None."""
    try:
        return _SWITCH.validate_python(value)
    except ValidationError:
        return None


def listed(value: Any) -> Any:
    """Wrap a single item in a list, so that a user can write it without brackets."""
    return [value] if isinstance(value, str | int | dict) else value


def host_and_port(text: str) -> str:
    """Return `text` if it is HOST:PORT, or raise `ValueError`."""
    found = re.fullmatch(r"([A-Za-z0-9._-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", text)
    if not found or int(found[2]) >= 2**16:
        raise ValueError(f"write HOST:PORT, with no scheme, not {text!r:.80}")
    return text


class Section(BaseModel):
    """The base of every group of settings: immutable, and with no unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        protected_namespaces=(),
    )
    #: For a key that other tools or papers use: the key of this section to suggest.
    key_synonyms: ClassVar[dict[str, str]] = {}

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_ambiguous_numbers(cls, given: Any, convert: ValidatorFunctionWrapHandler) -> Any:
        """Refuse `true` as a number, and a whole number with a point: `1.000` may be a thousand."""
        value = convert(given)
        if isinstance(given, bool) and isinstance(value, int | float) and not isinstance(value, bool):
            raise ValueError(f"expected a number, not {str(given).lower()}")
        if type(value) is int and (isinstance(given, float) or "." in str(given)):
            raise ValueError(f"write a whole number in digits alone, with no point (this reads as {given})")
        return value

    @classmethod
    def check(cls, values: Any) -> Self:
        """Validate `values`, or raise a `BadSetting` that names one key and its problem."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = error.errors()
        # A misspelt key also makes the right one seem missing, so it is told first.
        problem = min(problems, key=lambda p: p["type"] != "extra_forbidden")
        key, given = ".".join(map(str, problem["loc"]))[:200], problem["input"]
        # What is typed under these may be a key or a password, or hold one.
        shown = "what was given" if problem["loc"][:1] in (("anchor",), ("tracking",)) else f"{given!r:.60}"
        match problem["type"]:
            case "extra_forbidden":
                message = _unknown_key(cls, problem["loc"])
            case "invalid_key":
                message = "a key must be a name. If this is part of a number, write it with no comma"
            case "missing":
                message = "this key is required"
            case "model_type" | "dict_type":
                message = f"expected `key: value` pairs, not {shown}"
            case "value_error":
                message = str(problem["ctx"]["error"])
            case _:
                message = f"{problem['msg'].removeprefix('Input ')}, not {shown}"
        raise BadSetting(key, message)


def _unknown_key(root: type[BaseModel], place: tuple[int | str, ...]) -> str:
    section = root
    for name in place[:-1]:
        if isinstance(name, str) and (inner := _section_in(section.model_fields[name].annotation)):
            section = inner
    key = str(place[-1])
    if issubclass(section, Section) and key in section.key_synonyms:
        return f"unknown key. Did you mean {section.key_synonyms[key]!r}?"
    elsewhere = [f"{name}.{key}" for name, field in root.model_fields.items() if key in _keys_in(field.annotation)]
    if section is not root and key in root.model_fields:
        return "unknown key here. It belongs at the top level, with no indent."
    if elsewhere:
        return f"unknown key here. Did you mean {' or '.join(elsewhere)}?"
    own = " Values of your own go under `extra`." if "extra" in section.model_fields else ""
    return f"unknown key. {suggestion(key, section.model_fields)}{own}"


def _section_in(annotation: Any) -> type[BaseModel] | None:
    for candidate in annotation, *get_args(annotation):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None


def _keys_in(annotation: Any) -> list[str]:
    section = None if get_args(annotation) else _section_in(annotation)
    return list(section.model_fields) if section else []
