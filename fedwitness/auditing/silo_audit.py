"""What a silo's own audit has found so far, which it keeps in nodes/NAME/audit.json."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ..runs.folder import RunFolder, write_json
from .findings import Finding

_FILE_NAME = "audit.json"


class SiloAudit(BaseModel):
    """The state of one silo's audit. Nobody signs it, so it can never make an audit pass."""

    format: Literal[1] = 1
    #: The number of blocks that it has checked, and the last round that they close.
    blocks: int = 0
    task_id: str | None = None
    round_id: int = 0
    #: The proofs, and then the suspicions.
    findings: list[Finding] = []
    #: How many checks it could not make, by their code.
    unchecked: dict[str, int] = {}
    #: The public files that the server no longer had.
    missing: list[str] = []
    #: The server's files that it does not fetch, such as a global model that is one client's own.
    left_out: list[str] = []
    #: Why the silo takes no more part, if it has stopped on a proof.
    stopped: str | None = None

    @staticmethod
    def path(folder: RunFolder, node_id: str) -> Path:
        return folder.nodes / node_id / _FILE_NAME

    @classmethod
    def all_in(cls, folder: RunFolder) -> dict[str, "SiloAudit"]:
        """Return the audits of the silos that use this folder, by name. One that cannot be read is left out."""
        found = {}
        for path in sorted(folder.nodes.glob(f"*/{_FILE_NAME}")):
            with suppress(OSError, ValidationError):
                found[path.parent.name] = cls.model_validate_json(path.read_bytes())
        return found

    def write(self, folder: RunFolder, node_id: str) -> None:
        (path := self.path(folder, node_id)).parent.mkdir(parents=True, exist_ok=True)
        write_json(path, self.model_dump(mode="json"))
