"""Measures the CPU time and memory of `fedwitness predict` on a large table: python scripts/benchmark_predict.py [ROWS]

It trains on made-up rows of 9 numbers and 4 categories, with gaps, and then predicts on many more of them.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

COMMAND = [sys.executable, "-m", "fedwitness"]
HEADER = ",".join([*(f"n{n}" for n in range(9)), *(f"c{n}" for n in range(4)), "label"]) + "\n"
SCENARIO = "rounds: 1\nreport: false\ndata: {name: csv, path: train.csv, categorical: [c0, c1, c2, c3]}\n"


def thousand_rows() -> list[str]:
    rng = np.random.default_rng(0)
    numbers, categories = rng.normal(100, 20, (1000, 9)).round(1), rng.choice(["a", "b", "c"], (1000, 4))
    cells = np.where(rng.random((1000, 13)) < 0.05, "?", np.column_stack([numbers, categories]))
    return [f"{','.join(row)},{int(first > 100)}\n" for row, first in zip(cells, numbers[:, 0], strict=True)]


def measured(folder: Path, *arguments: str) -> str:
    process = subprocess.Popen([*COMMAND, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"fedwitness {' '.join(arguments)} failed")
    return f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MiB"


def main(count: int) -> None:
    rows = thousand_rows()
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("scenario.yaml").write_text(SCENARIO)
        (folder / "train.csv").write_text(HEADER + "".join(rows))
        measured(folder, "run", "scenario.yaml", "--out", "run")
        print("export --onnx:", measured(folder, "export", "run", "--out", "model", "--onnx"))
        for size in 1, count:
            with (folder / "new.csv").open("w") as file:
                file.write(HEADER)
                file.writelines(rows[n % len(rows)] for n in range(size))
            for options in [], ["--onnx"]:
                figures = measured(folder, "predict", "model", "new.csv", "--out", "out.csv", *options)
                print(f"{' '.join(['predict', *options])}, {size:,} rows: {figures}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
