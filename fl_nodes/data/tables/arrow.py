"""The parts of pyarrow that tables need. It ships no types."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]
import pyarrow.csv as arrow_csv  # type: ignore[import-untyped]

# A pyarrow.ChunkedArray.
Cells = Any

__all__ = ["Cells", "arrow_csv", "joined", "pa", "pc"]


def joined(columns: Iterable[Cells], kind: Any) -> Cells:
    """Join the columns end to end, with no copy, so that one call works on them all."""
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks], kind)
