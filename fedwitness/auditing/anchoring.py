"""Compares a chain with a checkpoint that was kept elsewhere."""

import json
from pathlib import Path

from fedwitness.chaincode.refusal import Refusal, parse
from fedwitness.ledger_gateway.checkpoint import Checkpoint
from fedwitness.ledger_gateway.ledger import VerifiedBlock

from ..errors import InputError
from ..run_folder import PathLike
from .findings import AuditReport, Place

MAX_CHECKPOINT_BYTES = 2**16


def read_checkpoint(path: PathLike) -> Checkpoint:
    try:
        with Path(path).expanduser().open("rb") as file:
            return parse(Checkpoint, json.loads(file.read(MAX_CHECKPOINT_BYTES)))
    except OSError as error:
        raise InputError(f"cannot read the checkpoint {path}: {error.strerror}") from None
    except (ValueError, RecursionError, Refusal) as error:
        raise InputError(
            f"{path} is not a checkpoint ({error}). Name a copy of a run's checkpoint.json."
        ) from None


class Anchor:
    def __init__(self, checkpoint: Checkpoint, report: AuditReport) -> None:
        self._checkpoint = checkpoint
        self._report = report
        self._height = 0
        self._is_settled = False

    def see(self, block: VerifiedBlock) -> None:
        kept, place = self._checkpoint, Place(self._report, block=block.number)
        self._height = block.number + 1
        if block.number == 0 and block.hash != kept.trust_root:
            self._is_settled = True
            place.prove(
                "checkpoint-root",
                None,
                f"The checkpoint's first block is {kept.trust_root}, and this ledger's is {block.hash}: "
                "it was signed anew, or the checkpoint is that of another run.",
            )
        elif self._height == kept.height and not self._is_settled:
            self._is_settled = True
            if block.hash == kept.head:
                self._report.anchored_through = block.number
            else:
                message = (
                    f"The checkpoint has {kept.head} here, and the ledger {block.hash}: it was rewritten."
                )
                place.prove("checkpoint-head", None, message)

    def see_end(self) -> None:
        if not self._is_settled:
            Place(self._report, block=self._height).prove(
                "checkpoint-height",
                None,
                f"The checkpoint has {self._checkpoint.height} blocks and the ledger {self._height}: "
                "its tail was cut.",
            )
