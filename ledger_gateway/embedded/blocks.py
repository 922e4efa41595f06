"""Builds and verifies the embedded ledger's blocks. Verification reads no disk and no clock."""

import hashlib
import json
import secrets
from datetime import UTC, datetime
from typing import Annotated, Any, NamedTuple

from cryptography import x509
from pydantic import AwareDatetime, Field, ValidationError

from fedwitness.chaincode.envelope import Identity, from_base64, open_envelope, read_identity, to_base64
from fedwitness.chaincode.records import Digest, Strict
from fedwitness.chaincode.refusal import Refusal

from ..identity import Signer, TrustRoots
from ..ledger import BrokenChain, CannotOpenLedger, VerifiedBlock

FORMAT = 1
NO_PREVIOUS = "0" * 64


class Block(NamedTuple):
    """A row of the table `blocks`. The signature covers the header, and the header the body."""

    number: int
    header: bytes
    body: bytes
    signature: bytes

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.header).hexdigest()


class _Header(Strict):
    number: int
    previous: Digest
    body_sha256: Digest
    time: AwareDatetime


class _Format(Strict, extra="ignore"):
    """The fields that block 0 has in every version of the format."""

    format: int
    writer: str


class _Genesis(Strict):
    format: int
    nonce: str
    writer: str
    roots: Annotated[list[str], Field(max_length=1000)]


class Body(Strict):
    """The content of every block after block 0."""

    transactions: list[dict[str, Any]]


def seal_block(number: int, previous: str, content: dict[str, Any], writer: Signer) -> Block:
    """Build the block that follows the hash `previous`, signed by `writer`."""
    body = json.dumps(content, separators=(",", ":")).encode()
    header = _Header(
        number=number, previous=previous, body_sha256=hashlib.sha256(body).hexdigest(), time=datetime.now(UTC)
    )
    header_bytes = header.model_dump_json().encode()
    return Block(number, header_bytes, body, writer.sign(header_bytes))


def genesis_block(writer: Signer, roots: TrustRoots) -> Block:
    """Build block 0, which names the writer and the trusted authorities."""
    genesis = _Genesis(
        format=FORMAT,
        nonce=secrets.token_hex(16),
        writer=to_base64(writer.identity.der),
        roots=[to_base64(der) for der in roots.der],
    )
    return seal_block(0, NO_PREVIOUS, genesis.model_dump(), writer)


class ChainVerifier:
    """Verifies blocks, given in order. Block 0 names the writer and the trust roots; its hash is the ledger id."""

    writer: Identity
    roots: TrustRoots
    ledger_id: str

    def __init__(self) -> None:
        self.height = 0
        self.head = NO_PREVIOUS

    def verify(self, block: Block) -> VerifiedBlock:
        """Verify the next block and return its transactions. Raises `BrokenChain`."""
        number = self.height
        try:
            header = self._read_header(block)
            if number == 0:
                self._read_genesis(block, header)
            else:
                self._check_signature(block)
            if header.number != number:
                raise BrokenChain("block-order", number, f"this place holds the signed block {header.number}")
            if header.previous != self.head:
                raise BrokenChain(
                    "block-link", number, f"it follows {header.previous}, but the block before is {self.head}"
                )
            envelopes = Body.model_validate_json(block.body).transactions if number else []
            transactions = [open_envelope(envelope, self.ledger_id) for envelope in envelopes]
            for transaction in transactions:
                self.roots.require_issued(transaction.signer, header.time)
        except ValidationError:
            raise BrokenChain("block-unreadable", number, "its header or body is not in the format") from None
        except Refusal as refusal:
            code = "certificate" if refusal.reason == "untrusted-certificate" else "transaction-signature"
            raise BrokenChain(code, number, str(refusal)) from None
        self.height, self.head = number + 1, block.hash
        return VerifiedBlock(number, block.hash, self.ledger_id, transactions)

    def _check_signature(self, block: Block) -> None:
        if not self.writer.has_signed(block.header, block.signature):
            raise BrokenChain("block-signature", self.height, "the ledger's writer did not sign this header")

    def _read_header(self, block: Block) -> _Header:
        if block.number != self.height:
            raise BrokenChain(
                "block-missing",
                self.height,
                f"it is not there: the next stored block is {block.number!r:.40}",
            )
        header = _Header.model_validate_json(block.header)
        found = hashlib.sha256(block.body).hexdigest()
        if found != header.body_sha256:
            raise BrokenChain(
                "block-content",
                block.number,
                f"its body hashes to {found}, its header says {header.body_sha256}",
            )
        return header

    def _read_genesis(self, block: Block, header: _Header) -> None:
        if header.number != 0:
            raise BrokenChain("block-order", 0, f"this place holds block {header.number}")
        declared = _Format.model_validate_json(block.body)
        self.writer = read_identity(from_base64(declared.writer))
        self._check_signature(block)
        if declared.format != FORMAT:
            raise CannotOpenLedger(f"the ledger has format {declared.format}; this release reads format {FORMAT}")
        genesis = _Genesis.model_validate_json(block.body)
        self.ledger_id = block.hash
        try:
            self.roots = TrustRoots(x509.load_der_x509_certificate(from_base64(der)) for der in genesis.roots)
        except (ValueError, x509.InvalidVersion):
            raise BrokenChain("certificate", 0, "a trust root is not an X.509 certificate") from None
        self.roots.require_issued(self.writer, header.time)
