"""What the audit holds of the round that is open."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from fedwitness.chaincode import records

Model = TypeVar("Model", bound=records.ModelRecord)


@dataclass(frozen=True)
class Published(Generic[Model]):
    """`file` is a copy with the signed digest, if the folder has one."""

    record: Model
    block: int
    file: Path | None


@dataclass(frozen=True)
class Round:
    opening: Published[records.GlobalModel]
    models: dict[str, Published[records.LocalModel]] = field(default_factory=dict)
    answered_in: dict[str, int] = field(default_factory=dict)
    declines: dict[str, str] = field(default_factory=dict)
