"""Times the table reader against numpy.loadtxt on the same files, and prints the table of docs/data.md.

The reader's time includes the split, the one-hot categories and the scaling. loadtxt only parses, and as it reads no
gaps, text or decimal commas, it always gets the plain file of the same numbers. Times are CPU seconds, best of five.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from fedwitness.fl_nodes.data.sets.table import Csv

REPEATS = 5
SHAPES = {"narrow": (200_000, 10), "wide": (1000, 2000)}


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def files(rows: int, columns: int) -> dict[str, str]:
    """The same random table in several forms."""
    rng = np.random.default_rng(0)
    numbers = np.char.mod("%.4f", 100 * rng.normal(size=(rows, columns)))
    labels = rng.integers(2, size=(rows, 1)).astype(str)
    header = [*(f"c{n}" for n in range(columns)), "label"]

    def text(cells: np.ndarray) -> str:
        return "".join(",".join(row) + "\n" for row in [header, *np.hstack([cells, labels]).tolist()])

    has_gap = (rng.random(numbers.shape) < 0.1) & (np.arange(columns) % 5 == 0)
    return {
        "plain": text(numbers),
        "gaps in a fifth of the columns": text(np.where(has_gap, "?", numbers)),
        "semicolons and decimal commas": text(numbers).replace(",", ";").replace(".", ","),
    }


def main() -> None:
    print("| Table | Form | Reader | `numpy.loadtxt` | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        plain, file = Path(folder, "plain.csv"), Path(folder, "table.csv")
        for name, (rows, columns) in SHAPES.items():
            forms = files(rows, columns)
            plain.write_text(forms["plain"])
            for form, text in forms.items():
                file.write_text(text)
                ours, theirs = partial(Csv().shape, file), partial(np.loadtxt, plain, delimiter=",", skiprows=1)
                own, other = np.min([(seconds(ours), seconds(theirs)) for _ in range(REPEATS)], axis=0)
                print(f"| {name}, {rows:,} x {columns:,} | {form} | {own:.2f} s | {other:.2f} s | {own / other:.1f} |")


if __name__ == "__main__":
    main()
