"""Rewrites a ledger with its writer's key, as an attack. The result is a valid chain: only a checkpoint exposes it."""

import json
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from fedwitness.chaincode.envelope import Envelope

from ..identity import Signer
from .blocks import seal_block
from .storage import FILE_NAME, BlockFile, stored_blocks


def rewrite_ledger(folder: Path, writer: Signer, edit: Callable[[list[Envelope]], list[Envelope]]) -> None:
    """Replace the transactions by what `edit` returns, and sign the blocks again from the first change on.

    The ledger must be closed.
    """
    head, *rest = stored_blocks(folder)
    old = [(block, json.loads(block.body)["transactions"]) for block in rest]
    envelopes = edit([envelope for _, held in old for envelope in held])
    with TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        BlockFile.create(draft := Path(scratch, "ledger"), head)
        with closing(BlockFile(draft)) as blocks:
            for place, envelope in enumerate(envelopes):
                is_kept = place < len(old) and old[place][1] == [envelope] and (not place or head is old[place - 1][0])
                head = (
                    old[place][0] if is_kept else seal_block(place + 1, head.hash, {"transactions": [envelope]}, writer)
                )
                blocks.append(head)
        for log in folder.glob(f"{FILE_NAME}-*"):
            log.unlink()
        (draft / FILE_NAME).replace(folder / FILE_NAME)
