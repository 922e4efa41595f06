"""A node's copy of a Fabric channel, which holds only its own consortium's transactions."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fabric_protos.common import common_pb2
from google.protobuf.message import DecodeError

from ..ledger import BrokenChain, VerifiedBlock
from .block_files import PARTIAL_FORMAT, Manifest, block_path, header_hash, read_block, write_block
from .messages import packed
from .redaction import redacted
from .verification.chain import ChainVerifier


class FabricCopy:
    """A `BlockCopy`. A block travels in Fabric's own format, with others' transactions taken out."""

    def __init__(self, folder: Path, chaincode: str, task_id: str) -> None:
        self._folder = folder
        self._manifest = Manifest(format=PARTIAL_FORMAT, chaincode=chaincode, task_id=task_id)
        self._subject = self._manifest.subject
        self._chain = ChainVerifier(self._manifest)

    def read(self, first: int) -> Iterator[bytes]:
        for number in itertools.count(first):
            if not block_path(self._folder, number).exists():
                return
            yield packed(redacted(read_block(self._folder, number), number, self._subject))

    def hash_of(self, block: bytes) -> str:
        with _parsing(None):
            return header_hash(common_pb2.Block.FromString(block).header).hex()

    def verify(self, block: bytes) -> VerifiedBlock:
        with _parsing(self._chain.height):
            return self._chain.verify(common_pb2.Block.FromString(block))

    def append(self, first: int, blocks: Sequence[bytes]) -> None:
        if first and Manifest.read(self._folder) != self._manifest:  # It began as a copy of the gateway's export.
            self._manifest.write(self._folder)
        for number, block in enumerate(blocks, first):
            with _parsing(number):
                write_block(self._folder, number, common_pb2.Block.FromString(block), self._manifest)

    def close(self) -> None:
        self._chain.close()


@contextmanager
def _parsing(number: int | None) -> Iterator[None]:
    try:
        yield
    except DecodeError:
        raise BrokenChain("block-unreadable", number, "it is not a Fabric block") from None
