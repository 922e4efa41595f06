"""Writes and reads a disclosure: a safetensors file of a client's samples, whose header opens its commitments."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.data.targets import MAX_TOKENS

from ..errors import InputError
from ..experiment.commitments import as_arrays
from ..runs.folder import replacing

_KEY = "fedwitness disclosure"


class Header(records.Strict):
    """All of a disclosure but the samples. Nothing in it counts until it is checked against the ledger."""

    format: Literal[1]
    node_id: records.Name
    #: Each is the very text whose SHA-256 the client signed.
    openings: Annotated[list[str], Field(min_length=1, max_length=10_000)]
    vocabulary: Annotated[list[str], Field(max_length=MAX_TOKENS)]
    #: Under secure aggregation, the client's mask secrets, by commitment and round.
    masks: dict[records.Digest, dict[int, records.Digest]] = records.optional({})


@dataclass(frozen=True)
class DisclosureFile:
    """A disclosure on disk. Its samples are read only when they are needed."""

    path: Path
    header: Header

    @classmethod
    def read(cls, path: Path) -> "DisclosureFile":
        """Read the header. Raises `InputError` if the file is no disclosure."""
        if not path.is_file():
            raise InputError(f"there is no file {path}")
        try:
            with safe_open(path, "np") as file:
                return cls(path, Header.model_validate_json((file.metadata() or {})[_KEY]))
        except ValidationError as error:
            is_later = any(problem["loc"] == ("format",) for problem in error.errors())
            why = "has the format of a later release" if is_later else "is damaged: its header is not a disclosure's"
        except (SafetensorError, KeyError):
            why = "is not a whole file that `fedwitness disclose` wrote"
        except OSError as error:
            why = f"cannot be read: {error}"
        raise InputError(f"{path} {why}")

    def samples(self) -> tuple[Samples, Samples]:
        """Read the training samples and the test samples. Raises `InputError` if the file has none."""
        try:
            with safe_open(self.path, "np") as file:
                train, test = (Samples(*(file.get_tensor(f"{n}_{part}") for part in "xy")) for n in ("train", "test"))
        except (SafetensorError, TypeError, ValueError) as error:
            raise InputError(f"{self.path} is damaged: {error}") from None
        return train, test

    def write(self, train: Samples, test: Samples) -> None:
        """Write the file, for its owner's eyes alone."""
        arrays = {name: np.ascontiguousarray(values) for name, values in as_arrays(train, test).items()}
        with replacing(self.path, durable=True) as draft:
            draft.unlink(missing_ok=True)
            draft.touch(0o600)
            save_file(arrays, draft, {_KEY: self.header.model_dump_json()})
            draft.chmod(0o600)
