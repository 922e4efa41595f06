"""The parts of pyarrow that tables need. It ships no types."""

from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]

# A pyarrow.Array or ChunkedArray of text.
Cells = Any

__all__ = ["Cells", "may_hold", "pa", "pc"]


def may_hold(cells: Cells, character: str) -> bool:
    """Whether an array's bytes have this character. That is far quicker to find than a cell that has it."""
    chunks = cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]
    return any(character.encode() in bytes(chunk.buffers()[2] or b"") for chunk in chunks)
