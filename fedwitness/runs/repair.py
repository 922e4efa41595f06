"""Reads repair.json, which marks a run as the repair of an earlier one."""

from pathlib import Path
from typing import Literal

from fedwitness.chaincode import records

from .folder import RunFolder


class Repair(records.Strict):
    """The content of repair.json. The clients in `barred` take no part in later rounds either."""

    format: Literal[1] = 1
    run: str
    parent: records.Parent
    barred: list[str]

    @property
    def folder(self) -> RunFolder:
        """The earlier run's folder."""
        return RunFolder(Path(self.run))

    @classmethod
    def of(cls, folder: RunFolder) -> "Repair | None":
        """Read the folder's repair.json, or return None if it is no repair."""
        return cls.model_validate_json(folder.repair.read_bytes()) if folder.repair.exists() else None
