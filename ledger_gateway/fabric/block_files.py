"""Reads an exported channel: one file for each block as a peer delivered it, and a manifest that names the run."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fabric_protos.common import common_pb2
from google.protobuf.message import DecodeError

from fedwitness.chaincode.records import Name, Strict, Text, digest_of, optional
from fedwitness.chaincode.refusal import Refusal, parse
from fedwitness.chaincode.task_ids import series_of

from ..checkpoint import Checkpoint
from ..ledger import FABRIC_MANIFEST, BrokenChain, CannotOpenLedger, create_atomically
from .messages import Message, packed
from .redaction import Subject, SubjectDigest

FORMAT = 1
#: The same, but its blocks may be partial.
PARTIAL_FORMAT = 2
MAX_BLOCK_BYTES = 128 * 2**20

# For the export that was last checkpointed: by its folder and trust root, its height, last hash and digest.
_digested: dict[tuple[Path, str], tuple[int, bytes, SubjectDigest]] = {}


class Manifest(Strict):
    """Names the run's chaincode and task, and the tasks that it `follows`, since a channel may carry many."""

    format: int = FORMAT
    chaincode: Text
    task_id: Name
    follows: list[Name] = optional([])

    @property
    def subject(self) -> Subject:
        return Subject(self.chaincode, frozenset(map(series_of, (*self.follows, self.task_id))))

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
        if manifest.format not in (FORMAT, PARTIAL_FORMAT):
            raise CannotOpenLedger(f"{path} has format {manifest.format}; this release reads formats 1 and 2")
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
        yield read_block(folder, number)


def arriving_blocks(folder: Path) -> Iterator[Message]:
    """Yield the blocks of an export that is still growing. Ask for a block only once its file is there."""
    return (read_block(folder, number) for number in itertools.count())


def take_checkpoint(folder: Path) -> Checkpoint:
    """Return a checkpoint of the exported blocks, without verifying them. Called again, it reads only the new ones."""
    height, manifest = height_of(folder), Manifest.read(folder)
    root, subject = manifest.trust_root(read_block(folder, 0)), manifest.subject
    done, head, digest = _digested.get((folder, root), (0, b"", SubjectDigest()))
    if not 0 < done <= height or header_hash(read_block(folder, done - 1).header) != head:
        done, digest = 0, SubjectDigest()
    for number in range(done, height):
        with suppress(BrokenChain):  # The audit reports it.
            digest = digest.after(read_block(folder, number), subject)
    head = header_hash(read_block(folder, height - 1).header)
    _digested.clear()
    _digested[folder, root] = height, head, digest
    return Checkpoint.of(root, height, head.hex(), digest.head(head))


def write_block(folder: Path, number: int, block: Message, manifest: Manifest) -> None:
    """Add a block to an export, whole or not at all. Block 0 creates the folder."""
    if number == 0:
        with create_atomically(folder) as draft:
            manifest.write(draft)
            block_path(draft, 0).parent.mkdir()
            block_path(draft, 0).write_bytes(packed(block))
    else:
        (draft := folder / ".block.part").write_bytes(packed(block))
        draft.replace(block_path(folder, number))


def height_of(folder: Path) -> int:
    """Return the number of the last block file, plus one."""
    return 1 + max((int(path.stem) for path in folder.glob(f"blocks/{'[0-9]' * 8}.block")), default=0)


def read_block(folder: Path, number: int) -> Message:
    """Return one exported block, unverified."""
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
