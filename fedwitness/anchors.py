"""`fedwitness.anchor`: write a run's checkpoint to an EVM chain."""

from typing import Any

from .auditing.anchoring import read_checkpoint
from .auditing.audit import chain_damage
from .errors import DamagedLedger, FedwitnessError, InputError
from .extras import needing
from .runs.folder import PathLike, RunFolder
from .runs.locks import exclusive_lock
from .runs.stored_ledger import current_checkpoint


class AnchorWriter:
    """Anchors runs from one funded account on an EVM chain. The key is held only in memory."""

    def __init__(self, rpc: Any, keystore: PathLike | None, password: str | None = None) -> None:
        with needing("evm"):
            from fedwitness.ledger_gateway.evm import EvmError

            from .runs.evm_access import open_account, open_chain

        self._account, self._chain = open_account(keystore, password), open_chain(rpc)
        try:
            self._chain.require_funds(self._account)
        except EvmError as error:
            raise InputError(str(error)) from None

    def anchor(self, folder: RunFolder) -> dict[str, Any]:
        """Anchor the run's current checkpoint, unless the chain has it already, and return the receipt."""
        from fedwitness.ledger_gateway.anchor_log import AnchorLog, Unconfirmed
        from fedwitness.ledger_gateway.evm import EvmError

        checkpoint, lock = current_checkpoint(folder), folder.path / ".anchors.lock"
        try:
            lock.touch()
            with exclusive_lock(lock):
                return AnchorLog(folder.path, self._chain, self._account).anchor(checkpoint).model_dump()
        except Unconfirmed as error:
            raise FedwitnessError(f"the anchor is not confirmed: {error}") from None
        except (EvmError, OSError) as error:
            raise FedwitnessError(f"the checkpoint was not anchored: {error}") from None


def anchor(
    run: PathLike, rpc: Any = None, keystore: PathLike | None = None, password: str | None = None
) -> dict[str, Any]:
    """Anchor the run's ledger as it is now. `rpc` is a URL or a web3 provider.

    With no `keystore`, the key comes from FEDWITNESS_EVM_KEY. Only two hashes and a height are sent.
    """
    folder = RunFolder.existing(run)
    notary = AnchorWriter(rpc, keystore, password)
    # An anchor cannot be taken back, so it must not be set on a chain that is damaged already.
    kept = [read_checkpoint(folder.checkpoint)] if folder.checkpoint.exists() else []
    if damage := chain_damage(folder, kept):
        raise DamagedLedger(f"{folder.path} was not anchored. {damage}")
    return notary.anchor(folder)
