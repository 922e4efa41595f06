"""Times reading a table against numpy.loadtxt, takes its peak memory, and prints the table of docs/speed.md.

The reader does all that a run does: it parses, splits, fills gaps, encodes categories, scales, shares the rows out and
hashes them. loadtxt only parses. It reads no gaps or decimal commas, so it gets the same table without them, and it
skips the columns of text. Each reading has a new process, and counts from the end of the imports. Needs Linux.
"""

import argparse
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from fedwitness.experiment.data import load_data, share_data
from fedwitness.fl_nodes.events import ignore
from fedwitness.scenarios.loading import load_plan

WORDS = ["north", "south-east", "Private", "Self-emp-not-inc", "Bachelors", "Some-college"]
REMARKS = ['"Called twice, no answer"', '"Said ""later"", then paid"', '"Moved to Köln,\nsecond floor"', "none"]
DIFFERENT_CELLS = 2**18  # A larger table repeats them.


@dataclass(frozen=True)
class Form:
    """A table of random `numbers`, and how it is written."""

    numbers: int
    digits: str = "%.4f"
    categories: int = 0
    has_remarks: bool = False
    gap: str | None = None
    rewrite: Callable[[str], str] = str
    settings: dict[str, Any] = field(default_factory=dict)


FORMS = {
    "50 columns": Form(50),
    "5,000 columns": Form(5000),
    "50,000 columns": Form(50_000),
    "3 columns": Form(3),
    "whole numbers": Form(784, "%d"),
    "gaps": Form(50, gap="?"),
    "categories": Form(20, categories=4),
    "quoted text": Form(20, has_remarks=True, settings={"ignore": ["remark"]}),
    "spaces after commas, and gaps": Form(50, gap="?", rewrite=lambda text: text.replace(",", ", ")),
    "semicolons and decimal commas": Form(50, rewrite=lambda text: text.replace(",", ";").replace(".", ",")),
    "thousands marks": Form(50, "%.1f", rewrite=lambda text: re.sub(r"(-?\b[1-9])\.(\d)", r'"\g<1>,000.\2"', text)),
    "a space before quotes": Form(
        20, has_remarks=True, rewrite=lambda text: text.replace(',"', ', "'), settings={"ignore": ["remark"]}
    ),
    "all in quotes, Windows line ends": Form(
        50, rewrite=lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text).replace("\n", "\r\n")
    ),
}


def write(form: Form, size: int, file: Path, plain: Path) -> None:
    """Write about `size` bytes in this form, and the same rows as loadtxt can read them."""
    rng, rows = np.random.default_rng(0), DIFFERENT_CELLS // form.numbers
    numbers = np.char.mod(form.digits, 100 * rng.normal(size=(rows, form.numbers)))
    texts = [rng.choice(WORDS, (rows, form.categories)), rng.choice(REMARKS, (rows, int(form.has_remarks)))]
    header = [*(f"c{n}" for n in range(form.numbers)), "label", *category_names(form), *["remark"] * form.has_remarks]
    labels = rng.integers(2, size=(rows, 1)).astype(str)

    def text(cells: np.ndarray) -> str:
        return "".join(",".join(row) + "\n" for row in np.hstack([cells, labels, *texts]).tolist())

    has_gap = (rng.random(numbers.shape) < 0.1) & (np.arange(form.numbers) % 5 == 0)
    body = form.rewrite(text(np.where(has_gap, form.gap, numbers) if form.gap else numbers)).encode()
    times = max(1, round(size / len(body)))
    file.write_bytes(form.rewrite(",".join(header) + "\n").encode() + body * times)
    plain.write_bytes(text(numbers).encode() * times)


def category_names(form: Form) -> list[str]:
    return [f"kind{n}" for n in range(form.categories)]


def memory(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def cost(name: str, file: Path, is_loadtxt: bool) -> tuple[float, int]:
    """Return the CPU seconds and the further bytes of memory that reading the file takes."""
    form = FORMS[name]
    data = {"name": "csv", "path": str(file), "categorical": category_names(form), **form.settings}
    scenario = load_plan({"data": data, "clients": {"count": 100}}).runs[0][1]
    import_module("fedwitness.fl_nodes.data.tables.reading")
    before, start = memory("VmRSS"), time.process_time()
    if is_loadtxt:
        quote = '"' if form.has_remarks else None
        np.loadtxt(file, delimiter=",", usecols=range(form.numbers + 1), quotechar=quote, encoding="utf-8")
    else:
        share_data(scenario, read := load_data(scenario.data, ignore))
        read.digest()
    return time.process_time() - start, memory("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=2, help="The best of these counts.")
    parser.add_argument("--form", action="append", choices=FORMS)
    options = parser.parse_args()
    print("| Table | Reader | `numpy.loadtxt` | Ratio | Memory ÷ file |\n|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        file, plain = Path(folder, "table.csv"), Path(folder, "plain.csv")
        for name in options.form or FORMS:
            write(FORMS[name], options.megabytes * 10**6, file, plain)
            pairs = [
                [pool.submit(cost, name, path, path is plain).result() for path in (file, plain)]
                for _ in range(options.repeats)
            ]
            (own, peak), (other, _) = np.min(pairs, axis=0)
            print(f"| {name} | {own:.2f} s | {other:.2f} s | {own / other:.1f} | {peak / file.stat().st_size:.1f} |")


if __name__ == "__main__":
    main()
