"""The settings of `reroute`. It acts on the exchange, so its work is in `detours`."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from fedwitness.chaincode.records import Task

from .base import Defense


@dataclass(frozen=True)
class Reroute(Defense):
    """A model that is on the ledger but does not arrive is fetched through up to `mirrors` other clients.

    It travels encrypted to the server, and is checked against its signed digest.
    """

    mirrors: Annotated[int, Field(ge=1, le=100)] = 3


def declared_reroute(task: Task) -> Reroute | None:
    declared: list[Any] = [rule.parameters for rule in task.defenses if rule.name == "reroute"]
    return Reroute(**declared[0]) if declared else None
