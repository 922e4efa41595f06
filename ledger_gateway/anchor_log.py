"""Anchors a checkpoint once, by keeping on disk what was sent and what was mined. Needs the extra `evm`."""

import json
import os
from contextlib import suppress
from pathlib import Path

from eth_account.signers.local import LocalAccount
from pydantic import TypeAdapter, ValidationError

from .checkpoint import Checkpoint
from .evm import Anchored, Attempt, EvmChain, EvmError, Reverted

FORMAT = 1

_ATTEMPTS = TypeAdapter(list[Attempt])


class Unconfirmed(EvmError):
    """A transaction may have been sent, and may still be mined. The message gives its hash."""


class AnchorLog:
    """Records one account's anchors on one chain, in a run's folder. Only one writer at a time may use a folder."""

    def __init__(self, folder: Path, chain: EvmChain, account: LocalAccount) -> None:
        self._receipts = folder / "anchors.jsonl"
        self._pending = folder / "anchors.pending.json"
        self._chain = chain
        self._account = account

    def anchor(self, checkpoint: Checkpoint) -> Anchored:
        """Finish any attempt that an earlier call left pending, then send `checkpoint` unless the chain has it."""
        if self._own_attempts() and (mined := self._write(checkpoint)) and mined.checkpoint == checkpoint:
            return mined
        same = (receipt for receipt in self._own_receipts() if receipt.checkpoint == checkpoint)
        if anchored := next(filter(self._chain.has, same), None) or self._write(checkpoint):
            return anchored
        raise EvmError("another transaction of the account took its nonce. Nothing was paid for it, so try again.")

    def _write(self, checkpoint: Checkpoint) -> Anchored | None:
        try:
            mined = self._chain.write(self._account, checkpoint, self._own_attempts(), self._add_attempt)
            if mined and mined not in self._own_receipts():
                with self._receipts.open("a", encoding="utf-8") as file:
                    file.write(json.dumps({"format": FORMAT} | mined.model_dump()) + "\n")
            self._clear_own_attempts()
            return mined
        except Reverted:
            self._clear_own_attempts()
            raise
        except (EvmError, OSError) as error:
            if not (attempts := self._own_attempts()):
                raise
            raise Unconfirmed(
                f"transaction {' or '.join(attempt.transaction for attempt in attempts)} may have been sent, "
                f"and may be mined: {error}. It is noted in {self._pending.name}, so trying again will not pay twice."
            ) from None

    def _add_attempt(self, attempt: Attempt) -> None:
        self._store([*self._attempts(), attempt])

    def _clear_own_attempts(self) -> None:
        self._store([attempt for attempt in self._attempts() if not self._is_own(attempt)])

    def _store(self, attempts: list[Attempt]) -> None:
        if not attempts:
            self._pending.unlink(missing_ok=True)
            return
        draft = self._pending.with_suffix(".part")
        with draft.open("wb") as file:
            file.write(_ATTEMPTS.dump_json(attempts, indent=2))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._pending)

    def _attempts(self) -> list[Attempt]:
        try:
            return _ATTEMPTS.validate_json(self._pending.read_bytes())
        except FileNotFoundError:
            return []
        except ValidationError:
            raise EvmError(
                f"{self._pending} is damaged. Delete it once the account has no transaction waiting to be mined."
            ) from None

    def _own_attempts(self) -> list[Attempt]:
        return list(filter(self._is_own, self._attempts()))

    def _own_receipts(self) -> list[Anchored]:
        receipts = []
        for line in self._receipts.read_bytes().splitlines() if self._receipts.exists() else []:
            with suppress(ValueError, AttributeError):  # A line that a crash cut short is still among the attempts.
                receipts.append(Anchored.model_validate({k: v for k, v in json.loads(line).items() if k != "format"}))
        return list(filter(self._is_own, receipts))

    def _is_own(self, sent: Attempt | Anchored) -> bool:
        return (sent.chain_id, sent.sender) == (self._chain.chain_id, self._account.address)
