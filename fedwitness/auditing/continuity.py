"""Stops a ledger's writer if the ledger falls short of its own checkpoint, the only sign that blocks were lost."""

from collections.abc import Iterable
from pathlib import Path

from fedwitness.ledger_gateway.checkpoint import Checkpoint
from fedwitness.ledger_gateway.embedded.storage import recover
from fedwitness.ledger_gateway.ledger import BrokenChain, VerifiedBlock

from ..errors import DamagedLedger
from ..runs.folder import RunFolder, write_json
from ..runs.stored_ledger import current_checkpoint
from .anchoring import read_checkpoint
from .audit import chain_damage


def require_uncut(folder: RunFolder, blocks: Iterable[VerifiedBlock] | None = None) -> None:
    """Raise `DamagedLedger` unless the ledger still holds all that its checkpoint saw. Call it before writing."""
    kept = _kept(folder)
    if not folder.ledger.exists():
        if kept or folder.addresses.exists():
            raise _refusal(folder, "The folder had a ledger, and it is gone.")
        return
    recover(folder.ledger)
    if kept and (damage := chain_damage(folder, [kept], blocks=blocks)):
        raise _refusal(folder, damage)


def require_uncut_channel(folder: RunFolder, network: Path) -> None:
    """Raise `DamagedLedger` unless the live channel still holds all that was exported from it."""
    if folder.ledger.exists() and (damage := chain_damage(folder, [current_checkpoint(folder)], network)):
        raise DamagedLedger(f"the channel of {network} does not hold all that {folder.ledger} has from it. {damage}")


def advance_checkpoint(folder: RunFolder) -> Checkpoint:
    """Write the ledger's checkpoint. Raise `DamagedLedger` if that would take the stored one back."""
    kept = _kept(folder)
    try:
        now = current_checkpoint(folder)
    except BrokenChain as damage:
        raise _refusal(folder, f"It is damaged: {damage}.") from None
    if now != kept:
        # A release before 0.5.0 wrote the same state of a shared channel in format 1.
        if kept and (now.trust_root != kept.trust_root or (now.height, now.format) <= (kept.height, kept.format)):
            raise _refusal(folder, "It was cut or replaced while it was open.")
        write_json(folder.checkpoint, now.model_dump(), durable=True)
    return now


def _kept(folder: RunFolder) -> Checkpoint | None:
    return read_checkpoint(folder.checkpoint) if folder.checkpoint.exists() else None


def _refusal(folder: RunFolder, why: str) -> DamagedLedger:
    return DamagedLedger(
        f"{folder.ledger} is not the ledger that was written here. {why} "
        f"Put the whole ledger back. {folder.checkpoint.name} was left as it is, as evidence."
    )
