"""The manifest of an evidence folder, evidence.json. Nobody signs it, so it can never make an audit pass."""

from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from fedwitness.chaincode.records import Digest, Name, Strict
from fedwitness.ledger_gateway.checkpoint import Checkpoint

from ..errors import InputError
from .folder import RunFolder

FORMAT = 1

FileKind = Literal[
    "global-model",
    "frozen-tensors",
    "sum",
    "server-payload",
    "server-model",
    "scores",
    "disputed-vector",
    "masked-vector",
    "single-client-model",
    "local-model",
    "client-payload",
]


class ListedFile(Strict):
    """A file that a record names. `round_id` and `node_id` are those of the first such record.

    `path` is its place in the evidence folder, if it is there. `clients` are those whose own model a
    `single-client-model` is, or gives away.
    """

    kind: FileKind
    sha256: Digest
    node_id: Name
    round_id: int | None = None
    path: str | None = None
    size: int | None = None
    clients: list[Name] | None = None


class Manifest(Strict):
    """Lists each file that the ledger names: as held, as left out on purpose, or as missing from the source."""

    format: int = FORMAT
    written_by: str
    with_local_models: bool
    tasks: list[Name]
    checkpoint: Checkpoint
    #: What the ledger declares was spent under differential privacy, as in summary.json.
    privacy: dict[str, Any] | None = None
    #: What the sender should know before handing the folder over.
    notices: list[str]
    files: list[ListedFile]
    left_out: list[ListedFile]
    missing: list[ListedFile]

    def write(self, folder: RunFolder) -> None:
        folder.evidence_manifest.write_text(self.model_dump_json(indent=1, exclude_none=True) + "\n", "utf-8")

    @classmethod
    def of(cls, folder: RunFolder) -> "Manifest | None":
        """Read the folder's manifest, or return None if it is no evidence folder."""
        path = folder.evidence_manifest
        if not path.is_file():
            return None
        try:
            content = path.read_bytes()
            if (found := _Format.model_validate_json(content).format) != FORMAT:
                raise InputError(f"{path} has format {found}; this release reads format {FORMAT}")
            return cls.model_validate_json(content)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except ValidationError:
            raise InputError(f"{path} is not a manifest. Delete it to read the rest of the folder.") from None


class _Format(BaseModel):
    """The field that every version of the manifest has."""

    format: int
