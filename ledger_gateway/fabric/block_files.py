"""Reads an exported channel: one file for each block as a peer delivered it, and a manifest that names the run."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from fabric_protos.common import common_pb2
from google.protobuf.message import DecodeError

from fedwitness.chaincode.records import Name, Strict, Text, digest_of, optional
from fedwitness.chaincode.refusal import Refusal, parse

from ..checkpoint import Checkpoint
from ..ledger import FABRIC_MANIFEST, BrokenChain, CannotOpenLedger
from .messages import Message

FORMAT = 1
MAX_BLOCK_BYTES = 128 * 2**20


class Manifest(Strict):
    """Names the run's chaincode and task, and the tasks that it `follows`, since a channel may carry many."""

    format: int = FORMAT
    chaincode: Text
    task_id: Name
    follows: list[Name] = optional([])

    def trust_root(self, first_block: Message) -> str:
        """Hash block 0 together with the manifest. Nobody signs the manifest, so a checkpoint must cover it."""
        return digest_of([header_hash(first_block.header).hex(), self.chaincode, self.task_id])

    def write(self, folder: Path) -> None:
        (folder / FABRIC_MANIFEST).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / FABRIC_MANIFEST
        try:
            with path.open("rb") as file:
                manifest = parse(cls, json.loads(file.read(2**16)))
        except (OSError, ValueError, RecursionError, Refusal) as error:
            raise CannotOpenLedger(f"cannot read {path}: {error}") from None
        if manifest.format != FORMAT:
            raise CannotOpenLedger(f"{path} has format {manifest.format}; this release reads format {FORMAT}")
        return manifest


def block_path(folder: Path, number: int) -> Path:
    return folder / "blocks" / f"{number:08d}.block"


def header_bytes(header: Message) -> bytes:
    """Encode a block header as Fabric hashes and signs it: the DER sequence (number, previous hash, data hash)."""

    def field(tag: int, content: bytes) -> bytes:
        if len(content) > 127:
            raise DecodeError("a block header is too long")
        return bytes([tag, len(content)]) + content

    number = header.number.to_bytes(header.number.bit_length() // 8 + 1)
    return field(0x30, field(2, number) + field(4, header.previous_hash) + field(4, header.data_hash))


def header_hash(header: Message) -> bytes:
    return hashlib.sha256(header_bytes(header)).digest()


def stored_blocks(folder: Path) -> Iterator[Message]:
    """Yield the exported blocks, unverified."""
    for number in range(height_of(folder)):
        yield _read_block(folder, number)


def arriving_blocks(folder: Path) -> Iterator[Message]:
    """Yield the blocks of an export that is still growing. Ask for a block only once its file is there."""
    return (_read_block(folder, number) for number in itertools.count())


def take_checkpoint(folder: Path) -> Checkpoint:
    """Return a checkpoint of the exported blocks, without verifying them."""
    height = height_of(folder)
    root, head = Manifest.read(folder).trust_root(_read_block(folder, 0)), _read_block(folder, height - 1)
    return Checkpoint(format=1, trust_root=root, height=height, head=header_hash(head.header).hex())


def height_of(folder: Path) -> int:
    """Return the number of the last block file, plus one."""
    return 1 + max((int(path.stem) for path in folder.glob(f"blocks/{'[0-9]' * 8}.block")), default=0)


def _read_block(folder: Path, number: int) -> Message:
    path = block_path(folder, number)
    if not path.is_file():
        raise BrokenChain("block-missing", number, f"there is no file {path.name}")
    try:
        if path.stat().st_size > MAX_BLOCK_BYTES:
            raise DecodeError
        return common_pb2.Block.FromString(path.read_bytes())
    except DecodeError:
        raise BrokenChain("block-unreadable", number, "it is not a Fabric block") from None
    except OSError as error:
        raise CannotOpenLedger(f"cannot read {path}: {error.strerror}") from None
