"""Checkpoints on an EVM chain. Needs the extra `evm`.

An anchor is a contract whose whole code is STOP and a checkpoint. Its address follows from its sender and
nonce, so all of a sender's anchors can be found with no registry, log search or archive node, nobody else
can add one, and nobody can change one.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from eth_account.signers.local import LocalAccount
from web3 import HTTPProvider, Web3
from web3.exceptions import TimeExhausted, Web3Exception, Web3RPCError
from web3.utils import get_create_address

from .checkpoint import Checkpoint

MAX_SENDER_TRANSACTIONS = 10_000
RECEIPT_SECONDS = 300

_MARK = b"\x00fedwitness\x01"  # STOP, a name, and the format's version.
_CODE = struct.Struct(f">{len(_MARK)}s32sQ32s")
# PUSH1 size, DUP1, PUSH1 11, PUSH1 0, CODECOPY, PUSH1 0, RETURN: the code is what follows these 11 bytes.
_CONSTRUCTOR = bytes([0x60, _CODE.size, 0x80, 0x60, 11, 0x60, 0, 0x39, 0x60, 0, 0xF3])


class EvmError(Exception):
    """Its message never holds the node's URL, which often has an access key in it."""


@dataclass(frozen=True)
class Anchored:
    chain_id: int
    sender: str
    transaction: str
    address: str
    checkpoint: Checkpoint


class EvmChain:
    def __init__(self, node: Any) -> None:
        """`node` is an HTTP URL or a web3 provider."""
        self._secret_parts = re.findall(r"[^/?&=:@.]{8,}", node) if isinstance(node, str) else []
        if isinstance(node, str):
            if not node.startswith(("http://", "https://")):
                raise EvmError("the EVM node's URL must start with http:// or https://")
            node = HTTPProvider(node, request_kwargs={"timeout": 30})
        self._eth = Web3(node).eth
        with self._explained():
            self.chain_id = int(self._eth.chain_id)

    def require_funds(self, account: LocalAccount) -> None:
        with self._explained():
            if not self._eth.get_balance(account.address) and self._eth.gas_price:
                raise EvmError(f"{account.address} has no funds on chain {self.chain_id}")

    def write(self, account: LocalAccount, checkpoint: Checkpoint) -> Anchored:
        code = _CODE.pack(
            _MARK, bytes.fromhex(checkpoint.trust_root), checkpoint.height, bytes.fromhex(checkpoint.head)
        )
        with self._explained():
            call: Any = {"from": account.address, "data": Web3.to_hex(_CONSTRUCTOR + code)}
            call["gas"] = self._eth.estimate_gas(call)
            call["nonce"] = self._eth.get_transaction_count(account.address, "pending")
            call |= {"chainId": self.chain_id, "gasPrice": self._eth.gas_price * 5 // 4}
            sent = self._eth.send_raw_transaction(account.sign_transaction(call).raw_transaction)
            try:
                receipt = self._eth.wait_for_transaction_receipt(sent, RECEIPT_SECONDS)
            except TimeExhausted:
                raise EvmError(f"{Web3.to_hex(sent)} was sent, but is not mined yet; it may still be") from None
            address = receipt["contractAddress"]
            if not receipt["status"] or address is None:
                raise EvmError(f"the chain rejected transaction {Web3.to_hex(sent)}")
        return Anchored(self.chain_id, account.address, Web3.to_hex(sent), address, checkpoint)

    def read(self, sender: str) -> list[Checkpoint]:
        """Every checkpoint that `sender` has ever anchored."""
        is_one_case = sender[2:] in (sender[2:].lower(), sender[2:].upper())
        if not Web3.is_address(sender) or not (is_one_case or Web3.is_checksum_address(sender)):
            raise EvmError(f"{sender!r:.12}... is not an account's address, or has a typing error")
        account = Web3.to_checksum_address(sender)
        with self._explained():
            if (count := self._eth.get_transaction_count(account)) > MAX_SENDER_TRANSACTIONS:
                raise EvmError(f"{account} has sent {count} transactions; at most {MAX_SENDER_TRANSACTIONS} are read")
            codes = (bytes(self._eth.get_code(get_create_address(account, n))) for n in range(count))  # type: ignore[arg-type]
            fields = [_CODE.unpack(code) for code in codes if len(code) == _CODE.size and code.startswith(_MARK)]
        return [
            Checkpoint(format=1, trust_root=root.hex(), height=height, head=head.hex())
            for _, root, height, head in fields
            if height
        ]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Web3RPCError as error:
            said = error.message
            for part in self._secret_parts:  # A node may repeat the URL that it was asked at.
                said = said.replace(part, "...")
            raise EvmError(f"the EVM node refused: {said:.300}") from None
        except (OSError, Web3Exception, ValueError, TypeError, KeyError) as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            cause = f"HTTP status {status}" if status else type(error).__name__
            raise EvmError(f"the EVM node gave no usable answer ({cause}). Check its URL.") from None
