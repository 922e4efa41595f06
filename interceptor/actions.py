"""The actions that a tap can take on the bytes that it has read."""

import math
from dataclasses import dataclass


class CannotModify(Exception):
    """The back end cannot make this change. It is raised so that the change does not fail unnoticed."""


@dataclass(frozen=True)
class Forward:
    """Pass the bytes on as they are."""


@dataclass(frozen=True)
class Drop:
    """Discard the bytes. A stream cannot go on past a gap, so all later bytes in that direction are lost too."""


@dataclass(frozen=True)
class Reset:
    """Tear the connection down at both ends."""


@dataclass(frozen=True)
class Delay:
    """Hold the bytes, and those behind them on this connection, then pass them on."""

    seconds: float

    def __post_init__(self) -> None:
        if not (math.isfinite(self.seconds) and self.seconds >= 0):
            raise ValueError(f"a delay must be 0 seconds or more, not {self.seconds!r}")


@dataclass(frozen=True)
class Modify:
    """Pass on other bytes in their place."""

    data: bytes

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes | bytearray):
            raise TypeError(f"Modify takes bytes, not {type(self.data).__name__}")


Action = Forward | Drop | Reset | Delay | Modify
