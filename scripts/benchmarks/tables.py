"""The tables that the benchmark prints. Each row is shown as soon as it is known, and again in its table at the end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from traceback import format_exc

from measuring import Failed, against


class Tables:
    def __init__(self) -> None:
        self._rows: dict[tuple[str, ...], list[str]] = {}
        self._notes: list[str] = []
        self.has_failed = False

    def add(self, cells: dict[str, object]) -> None:
        """Add a row to the table that has these columns."""
        self._add(tuple(cells), f"| {' | '.join(map(str, cells.values()))} |")

    def add_ratio(self, name: str, ratios: Sequence[float], bar: float | None = None) -> None:
        """Add a ratio, with a value for each repeat. Those that have a bar get a table of their own."""
        row = against(name, ratios, bar, 3 if max(ratios) < 0.1 else 2)
        if bar is None:
            self._add(("Ratio", "Measured"), row.removesuffix(" | |"))
        else:
            self._add(("Ratio", "Measured", "Bar", ""), row)

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)
            print(text, flush=True)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Report a failure in the block, and go on."""
        try:
            yield
        except (Failed, Exception) as error:
            self.has_failed = True
            print(error if isinstance(error, Failed) else format_exc(), flush=True)
            self.note(f"FAILED: {what}. The cause is above.")

    def print(self) -> None:
        for columns, rows in self._rows.items():
            print("", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", *rows, sep="\n")
        print("", *self._notes, sep="\n", flush=True)

    def _add(self, columns: tuple[str, ...], row: str) -> None:
        self._rows.setdefault(columns, []).append(row)
        print(row, flush=True)
