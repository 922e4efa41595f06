"""The answer to a health check, and the call that asks a role for it."""

import http.client
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import FedwitnessError
from ..runs.results import first_few
from .config import RoleConfig
from .waits import Awaited, Stall

#: The most clients that a list of the answer, or a label of the metrics, names.
MOST_NAMED = 50
_TIMEOUT_SECONDS = 5.0


@dataclass(frozen=True)
class Health:
    """How a role is doing at one moment."""

    role: str
    name: str
    task: str | None
    state: str
    round: int
    is_cut_off: bool
    troubles: Sequence[str]
    awaited: Sequence[Awaited]
    stalls: Sequence[Stall]
    #: The last round that the role's own audit has checked, and its findings by kind.
    audit: tuple[int, Mapping[str, int]] | None

    @property
    def trouble(self) -> str | None:
        stalls = [f"the rounds are stalled by {first_few(list(map(_describe, self.stalls)))}"] if self.stalls else []
        return "; ".join(line[:2000] for line in (*self.troubles, *stalls)) or None

    def as_json(self) -> dict[str, Any]:
        answer: dict[str, Any] = {key: getattr(self, key) for key in ("role", "name", "task", "state", "round")}
        answer["trouble"] = self.trouble
        if self.role == "server":
            answer["waiting_for"] = [one._asdict() for one in self.awaited[:MOST_NAMED]]
            answer["stalled_by"] = [one._asdict() for one in self.stalls[:MOST_NAMED]]
        if self.audit:
            answer["audit"] = {"round": self.audit[0], "findings": dict(self.audit[1])}
        return answer


def _describe(stall: Stall) -> str:
    when = f"in {stall.rounds} rounds, last in round" if stall.rounds > 1 else "in round"
    return f"{stall.name} (no {stall.step} {f'{when} {stall.round}' if stall.round else 'in time'})"


def ask_health(config: RoleConfig) -> dict[str, Any]:
    """Return the answer to a health check of a role on this host."""
    try:
        connection = http.client.HTTPConnection(address_file(config).read_text("ascii"), timeout=_TIMEOUT_SECONDS)
        connection.request("GET", "/health")
        answer: dict[str, Any] = json.loads(connection.getresponse().read(2**17))
        if answer["name"] == config.name:
            return answer
    except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException):
        pass
    raise FedwitnessError(f"{config.name} does not answer, so it is not running or hangs")


def address_file(config: RoleConfig) -> Path:
    """Return the file in which a role leaves the address of its health check."""
    return config.own_state / "health"
