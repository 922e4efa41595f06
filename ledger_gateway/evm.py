"""Writes and reads checkpoints on an EVM chain. Needs the extra `evm`.

An anchor is a contract whose whole code is STOP and a checkpoint. Its address follows from its sender and
nonce, so all of a sender's anchors can be found with no registry, log search or archive node, nobody else
can add one, and nobody can change one.
"""

import struct
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from eth_account.signers.local import LocalAccount
from pydantic import Field
from web3 import Web3
from web3.utils import get_create_address

from fedwitness.chaincode.records import Strict

from .checkpoint import Checkpoint
from .evm_node import EvmError, EvmNode

__all__ = ["Anchored", "Attempt", "EvmChain", "EvmError", "Reverted"]

MAX_SENDER_TRANSACTIONS = 10_000
RECEIPT_SECONDS = 300
# The pause between polls for a receipt. It doubles from the first value up to the second.
POLL_SECONDS = (0.5, 10.0)

_MARK = b"\x00fedwitness\x01"  # STOP, a name, and the format's version.
_CODE = struct.Struct(f">{len(_MARK)}s32sQ32s")
# PUSH1 size, DUP1, PUSH1 11, PUSH1 0, CODECOPY, PUSH1 0, RETURN: the code is what follows these 11 bytes.
_CONSTRUCTOR = bytes([0x60, _CODE.size, 0x80, 0x60, 11, 0x60, 0, 0x39, 0x60, 0, 0xF3])


class Reverted(EvmError):
    """The transaction was mined and failed, so its nonce is spent."""


class Attempt(Strict):
    """A signed transaction that may have been sent. Of those with one nonce, a chain mines at most one."""

    chain_id: int
    sender: Annotated[str, Field(pattern=r"^0x[0-9a-fA-F]{40}$")]
    nonce: Annotated[int, Field(ge=0, lt=2**64)]
    transaction: Annotated[str, Field(pattern=r"^0x[0-9a-f]{64}$")]
    checkpoint: Checkpoint


class Anchored(Strict):
    """The receipt for a checkpoint that was mined: its transaction, and the address of its contract."""

    chain_id: int
    sender: str
    transaction: str
    address: str
    checkpoint: Checkpoint


class EvmChain:
    """Writes and reads anchors through one EVM node."""

    def __init__(self, node: Any) -> None:
        """`node` is an HTTP URL or a web3 provider."""
        self._node = EvmNode(node)
        self.chain_id = self._node.ask(lambda eth: int(eth.chain_id))

    def require_funds(self, account: LocalAccount) -> None:
        if self._node.ask(lambda eth: not eth.get_balance(account.address) and eth.gas_price):
            raise EvmError(f"{account.address} has no funds on chain {self.chain_id}")

    def write(
        self,
        account: LocalAccount,
        checkpoint: Checkpoint,
        earlier: Sequence[Attempt],
        before_sending: Callable[[Attempt], None],
    ) -> Anchored | None:
        """Get one transaction mined: one of `earlier`, which share a nonce, or a new one for `checkpoint`.

        A new one takes that same nonce, and goes to `before_sending` before it is sent. The result is None if
        another transaction of the account took the nonce, so that none of these can be mined.
        """
        attempts, sender = list(earlier), account.address
        next_nonce = self._count(sender, "pending")
        nonce = attempts[0].nonce if attempts else next_nonce
        if not attempts or self._needs_resending(attempts, next_nonce):
            signed = self._sign(account, checkpoint, nonce)
            attempt = Attempt(
                chain_id=self.chain_id,
                sender=sender,
                nonce=nonce,
                transaction=Web3.to_hex(signed.hash),
                checkpoint=checkpoint,
            )
            if attempt not in attempts:
                before_sending(attempt)
                attempts.append(attempt)
            try:
                self._node.ask(lambda eth: eth.send_raw_transaction(signed.raw_transaction))
            except EvmError:
                # An error may follow a delivery: "already known" after a lost reply, say.
                if not self._known_to_node(attempts):
                    raise
        return self._await(attempts)

    def has(self, anchored: Anchored) -> bool:
        """Whether the chain still holds this anchor."""
        return self._code_at(anchored.address) == _code_of(anchored.checkpoint)

    def read(self, sender: str) -> list[Checkpoint]:
        """Return every checkpoint that `sender` has anchored."""
        is_one_case = sender[2:] in (sender[2:].lower(), sender[2:].upper())
        if not Web3.is_address(sender) or not (is_one_case or Web3.is_checksum_address(sender)):
            raise EvmError(f"{sender!r:.12}... is not an account's address, or has a typing error")
        account = Web3.to_checksum_address(sender)
        if (count := self._count(account, "latest")) > MAX_SENDER_TRANSACTIONS:
            raise EvmError(f"{account} has sent {count} transactions; at most {MAX_SENDER_TRANSACTIONS} are read")
        codes = (self._code_at(_address_of(account, nonce)) for nonce in range(count))
        fields = [_CODE.unpack(code) for code in codes if len(code) == _CODE.size and code.startswith(_MARK)]
        return [
            Checkpoint(format=1, trust_root=root.hex(), height=height, head=head.hex())
            for _, root, height, head in fields
            if height
        ]

    def _needs_resending(self, attempts: Sequence[Attempt], next_nonce: int) -> bool:
        """Whether the node has lost every attempt, or holds them only below the current gas price."""
        sender, nonce = attempts[0].sender, attempts[0].nonce
        if self._count(sender, "latest") > nonce:
            return False
        if known := self._known_to_node(attempts):
            return self._node.ask(lambda eth: all(sent["gasPrice"] < eth.gas_price for sent in known))
        if next_nonce < nonce:
            raise EvmError(f"the EVM node knows only {next_nonce} of the {nonce} transactions that came before it")
        # A higher count means that another transaction waits with this nonce. That one must not be replaced.
        return next_nonce == nonce

    def _sign(self, account: LocalAccount, checkpoint: Checkpoint, nonce: int) -> Any:
        call: Any = {"from": account.address, "data": Web3.to_hex(_CONSTRUCTOR + _code_of(checkpoint))}
        gas = self._node.ask(lambda eth: int(eth.estimate_gas(call)))
        # A quarter more is also enough for a node to replace a transaction that has fallen below the price.
        price = self._node.ask(lambda eth: eth.gas_price * 5 // 4)
        if (funds := self._node.ask(lambda eth: int(eth.get_balance(account.address)))) < gas * price:
            raise EvmError(f"{account.address} has {funds} wei, and an anchor needs {gas * price}")
        return account.sign_transaction(
            call | {"gas": gas, "gasPrice": price, "nonce": nonce, "chainId": self.chain_id}
        )

    def _known_to_node(self, attempts: Sequence[Attempt]) -> list[Any]:
        """Return the transactions of those attempts that the node has, mined or pending."""

        def find(transaction: Any) -> Any:
            return self._node.find(lambda eth: eth.get_transaction(transaction))

        return [found for attempt in attempts if (found := find(attempt.transaction))]

    def _await(self, attempts: Sequence[Attempt]) -> Anchored | None:
        deadline, pause = time.monotonic() + RECEIPT_SECONDS, POLL_SECONDS[0]
        while True:
            failure = EvmError(f"it was not mined within {RECEIPT_SECONDS} s")
            try:
                if mined := self._mined_by_receipt(attempts):
                    return mined
                if (possible := self._mined_by_state(attempts)) is not None and len(possible) < 2:
                    # One may have been mined and failed between those two checks.
                    return _anchored(possible[0]) if possible else self._mined_by_receipt(attempts)
            except Reverted:
                raise
            except EvmError as error:  # It says nothing about the transaction.
                failure = error
            if time.monotonic() >= deadline:
                raise failure
            time.sleep(pause)
            pause = min(2 * pause, POLL_SECONDS[1])

    def _mined_by_receipt(self, attempts: Sequence[Attempt]) -> Anchored | None:
        def status_of(transaction: Any) -> int | None:
            return self._node.find(lambda eth: int(eth.get_transaction_receipt(transaction)["status"]))

        for attempt in attempts:
            if (status := status_of(attempt.transaction)) == 0:
                raise Reverted(f"transaction {attempt.transaction} was mined, and failed")
            if status:
                return _anchored(attempt)
        return None

    def _mined_by_state(self, attempts: Sequence[Attempt]) -> list[Attempt] | None:
        """Return the attempts whose anchor is on the chain, or None while their nonce is unspent.

        It reads the chain's state, since receipts can lag or be pruned.
        """
        sender, nonce = attempts[0].sender, attempts[0].nonce
        # Both at one block, since a provider may send each call to another node.
        block = self._node.ask(lambda eth: int(eth.block_number))
        if self._count(sender, block) <= nonce:
            return None
        code = self._code_at(_address_of(sender, nonce), block)
        return [attempt for attempt in attempts if _code_of(attempt.checkpoint) == code]

    def _count(self, sender: Any, block: Any) -> int:
        return self._node.ask(lambda eth: int(eth.get_transaction_count(sender, block)))

    def _code_at(self, address: Any, block: Any = "latest") -> bytes:
        return self._node.ask(lambda eth: bytes(eth.get_code(address, block)))


def _code_of(checkpoint: Checkpoint) -> bytes:
    return _CODE.pack(_MARK, bytes.fromhex(checkpoint.trust_root), checkpoint.height, bytes.fromhex(checkpoint.head))


def _address_of(sender: Any, nonce: Any) -> str:
    return get_create_address(sender, nonce)


def _anchored(attempt: Attempt) -> Anchored:
    return Anchored(
        chain_id=attempt.chain_id,
        sender=attempt.sender,
        transaction=attempt.transaction,
        address=_address_of(attempt.sender, attempt.nonce),
        checkpoint=attempt.checkpoint,
    )
