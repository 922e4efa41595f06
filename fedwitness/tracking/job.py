"""What a run tells its tracking process, and what that remembers between its starts."""

import os
import secrets
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from pydantic import BaseModel, Field

from fedwitness.chaincode.records import digest_of

from ..runs.folder import RunFolder, write_json
from ..settings.tracking import Tracking

Parameters = dict[str, bool | int | float | str]


class Value(NamedTuple):
    """One cell of metrics.csv."""

    column: str
    round_id: int
    number: float


class Log(Protocol):
    """An open run in a tracking tool."""

    def has(self, value: Value) -> bool:
        """Whether it held this cell when it was opened."""

    def add(self, values: list[Value]) -> None: ...

    def close(self, status: str) -> None: ...


class Job(BaseModel):
    """A run to log under `name`. `database` is MLflow's local one, for when no server is named."""

    settings: Tracking
    folder: Path
    name: str
    database: Path
    parameters: Parameters

    @property
    def uri(self) -> str | None:
        """The MLflow store that the user has named. One from the environment may hold a password."""
        return self.settings.uri or os.environ.get("MLFLOW_TRACKING_URI") or None

    @property
    def experiment(self) -> str:
        return self.settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "fedwitness"

    @property
    def destination(self) -> str:
        """A digest of where it logs to."""
        place = [self.uri or str(self.database), self.experiment] if self.settings.name == "mlflow" else []
        return digest_of(repr([self.settings.name, *place]))

    @property
    def state_folder(self) -> Path:
        return RunFolder(self.folder).tracking_state


class State(BaseModel):
    """private/tracking/state.json: the id by which MLflow's run is found again, and where the log is complete."""

    format: Literal[1] = 1
    id: str = Field(default_factory=lambda: secrets.token_hex(16), pattern="^[0-9a-f]{32}$")
    complete_in: str | None = None

    @classmethod
    def read(cls, job: Job) -> "State":
        file = job.state_folder / "state.json"
        return cls.model_validate_json(file.read_bytes()) if file.exists() else cls()

    def write(self, job: Job) -> None:
        write_json(job.state_folder / "state.json", self.model_dump(), durable=True)
