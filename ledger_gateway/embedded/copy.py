"""A node's copy of an embedded ledger."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..ledger import BrokenChain, VerifiedBlock
from .blocks import Block, ChainVerifier
from .storage import BlockFile, stored_blocks


class EmbeddedCopy:
    """A `BlockCopy`. A block travels as its header, its signature in hex and its body, each on a line."""

    def __init__(self, folder: Path, ledger_id: str) -> None:
        self._folder = folder
        self._ledger_id = ledger_id
        self._chain = ChainVerifier()
        self._file: BlockFile | None = None

    def read(self, first: int) -> Iterator[bytes]:
        for block in stored_blocks(self._folder, first=first) if self._folder.exists() else ():
            yield b"\n".join([block.header, block.signature.hex().encode(), block.body])

    def hash_of(self, block: bytes) -> str:
        return _parsed(0, block).hash

    def verify(self, block: bytes) -> VerifiedBlock:
        verified = self._chain.verify(_parsed(self._chain.height, block))
        if verified.trust_root != self._ledger_id:
            raise BrokenChain("checkpoint-root", 0, f"it begins another ledger than {self._ledger_id}")
        return verified

    def append(self, first: int, blocks: Sequence[bytes]) -> None:
        parsed = [_parsed(number, block) for number, block in enumerate(blocks, first)]
        if first == 0:
            BlockFile.create(self._folder, parsed.pop(0))
        self._file = self._file or BlockFile(self._folder)
        self._file.append(*parsed)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _parsed(number: int, block: bytes) -> Block:
    try:
        header, signature, body = block.split(b"\n", 2)
        return Block(number, header, body, bytes.fromhex(signature.decode()))
    except ValueError:
        raise BrokenChain("block-unreadable", number, "it is not in the format") from None
