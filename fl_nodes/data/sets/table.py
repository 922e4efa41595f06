"""A user's own CSV tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..samples import DataSet
from ..source import DataSource


def _no_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write it in quotes, as the file spells it")
    return value


# What a cell holds. YAML reads `true` as a truth value, which would pass for the number 1.
Cell = Annotated[str | float, BeforeValidator(_no_truth_value)]


@dataclass(frozen=True)
class Csv(DataSource):
    """Your own table, or a list of them, with a row for each sample. `label` names the column to predict.

    Every other column is a number, unless it is listed as `categorical`, as the `group`, or to `ignore`.
    `columns` names those of a file with no header. `relabel` renames or merges labels. `missing` lists further marks
    for a missing value. `values` lists those of the label or of a category, where the file may lack some.
    Under regression and multi-label, `label` may be a list. `separator` parts the tags in one multi-label column.
    """

    label: str | Annotated[tuple[str, ...], Field(min_length=1)] = "label"
    group: str | None = None
    categorical: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    values: dict[str, tuple[str | float, ...]] | None = None
    decimal: Literal[".", ","] | None = None
    test_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.2
    columns: Annotated[tuple[str, ...], Field(min_length=2)] | None = None
    relabel: dict[Cell, Cell] | None = None
    missing: tuple[Cell, ...] = ()
    encoding: str = "utf-8"
    separator: Annotated[str, Field(min_length=1)] | None = None
    possible_targets = ("classes", "numbers", "labels")

    def shape(self, path: Path | Sequence[Path]) -> DataSet:
        """Read one file or several. Of several, each is a group, unless `group` names a column."""
        from ..tables.reading import read_tables

        return read_tables(self, [path] if isinstance(path, Path) else path, by_file=not isinstance(path, Path))
