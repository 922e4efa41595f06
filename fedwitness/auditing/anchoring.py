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
from .findings import AuditReport, Location

MAX_CHECKPOINT_BYTES = 2**16


def read_checkpoint(path: PathLike) -> Checkpoint:
    """Read a copy of a run's checkpoint.json."""
    try:
        with Path(path).expanduser().open("rb") as file:
            return parse(Checkpoint, json.loads(file.read(MAX_CHECKPOINT_BYTES)))
    except OSError as error:
        raise InputError(f"cannot read the checkpoint {path}: {error.strerror}") from None
    except (ValueError, RecursionError, Refusal) as error:
        raise InputError(f"{path} is not a checkpoint ({error}). Name a copy of a run's checkpoint.json.") from None


def read_anchors(sender: str, rpc: Any) -> list[Checkpoint]:
    """Read the checkpoints that an account has sent to an EVM chain."""
    with needing("evm"):
        from fedwitness.ledger_gateway.evm import EvmError

        from ..runs.evm_access import open_chain
    try:
        return open_chain(rpc).read(sender)
    except EvmError as error:
        raise InputError(str(error)) from None


class CheckpointComparison:
    """Compares the chain with every checkpoint that has its trust root, so a later anchor cannot undo an earlier."""

    codes = (
        "checkpoint-root",
        "checkpoint-head",
        "checkpoint-height",
        "peer-behind",
        "no-anchor",
        "other-anchors",
        "weak-checkpoint",
    )

    def __init__(self, name: str, checkpoints: Sequence[Checkpoint], report: AuditReport) -> None:
        self._name = name
        self.checkpoints = checkpoints
        self._report = report
        self._height = 0
        self._has_begun = self._has_gaps = False
        self._heads: dict[int, set[str]] = defaultdict(set)

    def add(self, block: VerifiedBlock) -> None:
        """Compare the next block with the checkpoints that end on it."""
        at = Location(block=block.number)
        self._height = block.number + 1
        self._has_begun |= bool(block.transactions)
        self._has_gaps |= self._has_begun and block.is_partial
        if block.number == 0:
            self._choose_checkpoints(block.trust_root, at)
        if self._height not in self._heads:
            return
        heads, head = self._heads.pop(self._height), block.checkpoint.head
        if others := heads - {block.hash, head}:
            self._heads.clear()
            how = "it was rewritten, or a record was left out" if self._has_gaps else "it was rewritten"
            message = f"{self._name} has {min(others)} here, and the ledger {head}: {how}."
            self._report.add(at.proof("checkpoint-head", None, message))
        elif self._has_gaps and head not in heads:
            message = (
                f"{self._name} vouches only for whole blocks, and transactions were taken out of some. "
                "It is from a release before 0.5.0, or what was taken out is this task's own."
            )
            self._report.add(at.unchecked("weak-checkpoint", None, message))
        else:
            self._report.anchored_through = block.number

    def end(self, *, is_live: bool) -> None:
        """Report the checkpoints that lie beyond the last block."""
        if not self._heads:
            return
        at, message = Location(block=self._height), f"{self._name} has {max(self._heads)} blocks"
        if is_live:
            message += f", and the peers that answered only {self._height}."
            self._report.add(at.unchecked("peer-behind", None, message))
        else:
            message += f" and the ledger {self._height}: its tail was cut."
            self._report.add(at.proof("checkpoint-height", None, message))

    def _choose_checkpoints(self, trust_root: str, at: Location) -> None:
        for checkpoint in self.checkpoints:
            if checkpoint.trust_root == trust_root:
                self._heads[checkpoint.height].add(checkpoint.head)
        others = {checkpoint.trust_root for checkpoint in self.checkpoints} - {trust_root}
        if self._heads and others:
            message = f"This history's trust root is {trust_root}. The sender has anchored {len(others)} more."
            self._report.add(at.note("other-anchors", None, message))
        if not self.checkpoints:
            self._report.add(at.unchecked("no-anchor", None, f"{self._name} does not exist on that chain."))
        elif not self._heads:
            message = (
                f"{self._name} has the trust root {self.checkpoints[-1].trust_root}, "
                f"and this ledger {trust_root}: it was signed anew, or it is another run."
            )
            self._report.add(at.proof("checkpoint-root", None, message))
