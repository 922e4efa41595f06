"""Compares a chain with checkpoints that were kept elsewhere: in a file, or on an EVM chain."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedwitness.chaincode.refusal import Refusal, parse
from fedwitness.ledger_gateway.checkpoint import Checkpoint
from fedwitness.ledger_gateway.ledger import VerifiedBlock

from ..errors import InputError
from ..extras import needing
from ..runs.folder import PathLike
from .findings import AuditReport, Place

MAX_CHECKPOINT_BYTES = 2**16


def read_checkpoint(path: PathLike) -> Checkpoint:
    try:
        with Path(path).expanduser().open("rb") as file:
            return parse(Checkpoint, json.loads(file.read(MAX_CHECKPOINT_BYTES)))
    except OSError as error:
        raise InputError(f"cannot read the checkpoint {path}: {error.strerror}") from None
    except (ValueError, RecursionError, Refusal) as error:
        raise InputError(f"{path} is not a checkpoint ({error}). Name a copy of a run's checkpoint.json.") from None


def read_anchors(sender: str, rpc: Any) -> list[Checkpoint]:
    with needing("evm"):
        from fedwitness.ledger_gateway.evm import EvmError

        from ..runs.evm_access import open_chain
    try:
        return open_chain(rpc).read(sender)
    except EvmError as error:
        raise InputError(str(error)) from None


class Witness:
    """Holds the chain to every checkpoint with its trust root, so a later anchor cannot undo an earlier."""

    def __init__(self, name: str, checkpoints: Sequence[Checkpoint], report: AuditReport) -> None:
        self._name = name
        self.checkpoints = checkpoints
        self._report = report
        self._height = 0
        self._heads: dict[int, set[str]] = defaultdict(set)

    def see(self, block: VerifiedBlock) -> None:
        place = Place(self._report, block=block.number)
        self._height = block.number + 1
        if block.number == 0:
            self._choose_checkpoints(block.trust_root, place)
        if self._height not in self._heads:
            return
        if others := self._heads.pop(self._height) - {block.hash}:
            self._heads.clear()
            message = f"{self._name} has {min(others)} here, and the ledger {block.hash}: it was rewritten."
            place.prove("checkpoint-head", None, message)
        else:
            self._report.anchored_through = block.number

    def see_end(self, *, is_live: bool) -> None:
        if not self._heads:
            return
        place, message = Place(self._report, block=self._height), f"{self._name} has {max(self._heads)} blocks"
        if is_live:
            place.cannot_check("peer-behind", None, f"{message}, and the peers that answered only {self._height}.")
        else:
            place.prove("checkpoint-height", None, f"{message} and the ledger {self._height}: its tail was cut.")

    def _choose_checkpoints(self, trust_root: str, place: Place) -> None:
        for checkpoint in self.checkpoints:
            if checkpoint.trust_root == trust_root:
                self._heads[checkpoint.height].add(checkpoint.head)
        others = {checkpoint.trust_root for checkpoint in self.checkpoints} - {trust_root}
        if self._heads and others:
            message = f"This history's trust root is {trust_root}. The sender has anchored {len(others)} more."
            place.note("other-anchors", None, message)
        if not self.checkpoints:
            place.cannot_check("no-anchor", None, f"{self._name} does not exist on that chain.")
        elif not self._heads:
            place.prove(
                "checkpoint-root",
                None,
                f"{self._name} has the trust root {self.checkpoints[-1].trust_root}, "
                f"and this ledger {trust_root}: it was signed anew, or it is another run.",
            )
