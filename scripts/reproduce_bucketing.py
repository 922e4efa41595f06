"""The bucketing paper's table under Mimic, on MNIST sorted by label: 5 rules, with and without buckets, and 3 seeds.

Each run stores its state in OUT after every 30 steps, and the script goes on from there.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from pathlib import Path

import numpy as np
from bucketing.authors import compare
from bucketing.training import RULES, Training, read_mnist

from fedwitness.scenarios.schema import cores

Run = tuple[str, int, int]  # rule, size of a bucket or 0 for none, seed

EPOCHS, STEPS, SCORED_EPOCHS, MARGIN = 20, 30, 5, 0.05
SIZES = (0, 2)
# By seed, the client that the authors' attackers copied. They chose it by random numbers of a GPU.
VICTIMS = (14, 17, 1)
# The mean and the deviation over the seeds, without and with buckets. From the authors' outputs/exp2.
PUBLISHED = {
    "fedavg": ((0.9273, 0.0032), (0.9267, 0.0027)),
    **dict.fromkeys(("authors-krum", "krum"), ((0.3733, 0.0678), (0.5315, 0.0396))),
    "median": ((0.6427, 0.0370), (0.7860, 0.0315)),
    "geometric-median": ((0.7893, 0.0927), (0.9117, 0.0051)),
    "centered-clipping": ((0.9153, 0.0006), (0.9256, 0.0021)),
}

data_in = cache(read_mnist)


def file_of(out: Path, run: Run) -> Path:
    return out / "{}-size{}-seed{}.npz".format(*run)


def train(out: Path, data: Path, run: Run) -> None:
    (samples, test), file = data_in(data), file_of(out, run)
    training, done, accuracies = Training(samples, *run, VICTIMS[run[2]]), 0, []
    if file.exists():
        with np.load(file) as stored:
            arrays = dict(stored)
        training.model, done, accuracies = arrays.pop("model"), int(arrays.pop("epochs")), [*arrays.pop("accuracies")]
        training.state.update(arrays)
    for epoch in range(done, EPOCHS):
        started = time.process_time()
        for _ in training.epoch(epoch, STEPS):
            pass
        if epoch >= EPOCHS - SCORED_EPOCHS:
            accuracies.append(training.accuracy(test))
        draft = file.with_suffix(".part.npz")
        np.savez(draft, model=training.model, epochs=epoch + 1, accuracies=accuracies, **training.state)
        draft.replace(file)
        print(f"{file.stem}: epoch {epoch + 1}/{EPOCHS}, {time.process_time() - started:.0f} s of CPU", file=sys.stderr)


def result_of(out: Path, run: Run) -> float | None:
    """Return a finished run's mean accuracy over its last epochs."""
    if not (file := file_of(out, run)).exists():
        return None
    with np.load(file) as stored:
        return float(stored["accuracies"].mean()) if stored["epochs"] == EPOCHS else None


def print_table(out: Path) -> None:
    print("| Rule | Buckets of 2 | Published | Ours | Seeds | Difference |\n|---|---|---|---|---|---|")
    for rule, published in PUBLISHED.items():
        for size, (theirs, deviation) in zip(SIZES, published, strict=True):
            found = [result_of(out, (rule, size, seed)) for seed in range(len(VICTIMS))]
            ours, cells = [one for one in found if one is not None], "not run | 0 | "
            if ours:
                off = statistics.mean(ours) - theirs
                spread = f" ± {statistics.stdev(ours):.3f}" if len(ours) > 1 else ""
                verdict = " so far" if len(ours) < len(found) else ": **a miss**" if abs(off) > MARGIN else ""
                cells = f"{statistics.mean(ours):.3f}{spread} | {len(ours)} | {off:+.3f}{verdict}"
            print(f"| `{rule}` | {'Yes' if size else 'No'} | {theirs:.3f} ± {deviation:.3f} | {cells} |")


def print_comparison(folder: Path, data: Path, runs: list[Run], steps: int) -> None:
    print("| Rule | Buckets of 2 | Seed | Distance | Our CPU s a step | Theirs |\n|---|---|---|---|---|---|")
    for rule, size, seed in runs:
        gap, ours, theirs = compare(folder, data_in(data)[0], rule, size, seed, steps)
        print(f"| `{rule}` | {'Yes' if size else 'No'} | {seed} | {gap:.1e} | {ours:.2f} | {theirs:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("data", type=Path, help="a folder with the files of MNIST")
    parser.add_argument("--jobs", type=int, default=cores(), help="runs side by side; 0 only prints the table")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=[rule for rule in RULES if rule != "krum"])
    parser.add_argument("--sizes", nargs="+", type=int, choices=SIZES, default=SIZES, help="0 is without buckets")
    parser.add_argument("--seeds", nargs="+", type=int, choices=range(len(VICTIMS)), default=range(len(VICTIMS)))
    parser.add_argument("--check", type=Path, help="a folder with the authors' code: only compare a few steps with it")
    parser.add_argument("--check-steps", type=int, default=2, help="in each of the two epochs that --check runs")
    options = parser.parse_args()
    runs = list({(rule, size, seed): 0 for seed in options.seeds for rule in options.rules for size in options.sizes})
    if options.check:
        print_comparison(options.check, options.data, runs, options.check_steps)
        return
    options.out.mkdir(parents=True, exist_ok=True)
    due = [run for run in runs if result_of(options.out, run) is None] if options.jobs else []
    with ProcessPoolExecutor(options.jobs or 1) as pool:
        try:
            for finished in as_completed([pool.submit(train, options.out, options.data, run) for run in due]):
                finished.result()
        finally:
            pool.shutdown(cancel_futures=True)
    print_table(options.out)


if __name__ == "__main__":
    main()
