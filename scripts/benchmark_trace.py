"""Measures whom `trace` accuses, after backdoors, flipped labels and no attack: python -m scripts.benchmark_trace OUT

Each run is traced into OUT/NAME.json and then deleted, so the script goes on where it stopped. Every run has a seed of
its own. Repeats below 100 are for working on the method and its bounds, and the published figures use none of them.
It exits with 1 if a figure misses its bar.
"""

import argparse
import csv
import json
import shutil
import statistics
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fedwitness
from fedwitness.attacks.data.backdoor import PixelTrigger
from fedwitness.experiment.data import load_data
from fedwitness.experiment.experiment import Experiment
from fedwitness.fl_nodes.events import ignore
from fedwitness.scenarios.resolving import resolve
from fedwitness.scenarios.schema import Data

Result = dict[str, Any]

FIRST_PUBLISHED_REPEAT = 100
MODELS, RULES = ("mlp", "cnn", "resnet"), ("fedavg", "median", "trimmed-mean")
SPLITS = {"iid": "iid", "dirichlet": {"name": "dirichlet", "alpha": 0.5}}
SOURCE, TARGET = 7, 9
#: A backdoor worked if it takes this share of the other classes' images to its target.
WORKED = 0.5
#: Each way of asking: how many mistakes are traced, and whether there are references.
TRIALS = {"1 input": (1, True), "20 inputs": (20, True), "1 input, no references": (1, False)}
LEAST_NAMED, MOST_HONEST, LEAST_SILENT = 0.95, 0.01, 0.95


@dataclass(frozen=True)
class Case:
    model: str
    split: str
    rule: str
    attack: str
    repeat: int

    @property
    def name(self) -> str:
        return "_".join(map(str, astuple(self)))

    def scenario(self, out: Path) -> dict[str, Any]:
        seed = self.repeat * 10**6 + zlib.crc32(self.name.encode()) % 10**6
        attack: dict[str, Any] = {"name": self.attack, "clients": 4}
        if self.attack == "label-flip":
            attack |= {"source": SOURCE, "target": TARGET}
        elif self.model == "resnet":
            attack |= {"target": seed % 10, "size": 3}
        else:  # The median stops a weaker backdoor in these models, which leaves nothing to trace.
            attack |= {"target": seed % 10} | ({"clients": 6, "size": 7} if self.rule == "median" else {})
        images = out / f"fashion-{14 if self.model == 'resnet' else 28}.npz"
        return {
            "seed": seed,
            "rounds": 15,
            "model": self.model,
            "data": {"name": "npz", "path": str(images), "samples_per_client": 200, "partition": SPLITS[self.split]},
            "clients": {"count": 20, "per_round": 10, "batch_size": 16},
            "server": {"aggregator": self.rule, "evaluate_every": 15},
            "attacks": [] if self.attack == "clean" else [attack],
            "workers": 1,
            "report": False,
        }


def cases(repeats: Iterable[int]) -> Iterator[Case]:
    for repeat, *cell, rule, attack in product(repeats, MODELS, SPLITS, RULES, ("backdoor", "clean", "label-flip")):
        if attack != "label-flip" or rule == "fedavg":
            yield Case(*cell, rule, attack, repeat)


def write_images(fashion_mnist: Path, out: Path) -> None:
    """Write a part of Fashion-MNIST, as it is and at half the size."""
    data = load_data(Data(name="fashion-mnist", path=str(fashion_mnist)), ignore)
    for side in 28, 14:
        arrays = {}
        for name, (x, y) in {"train": data.train[:20_000], "test": data.test[:2000]}.items():
            blocks = x.reshape(-1, 1, side, 28 // side, side, 28 // side)
            arrays |= {f"x_{name}": blocks.mean(axis=(3, 5)).round().astype(np.uint8), f"y_{name}": y}
        np.savez(out / f"fashion-{side}.npz", **arrays)


def mistakes_and_references(scenario: dict[str, Any], folder: Path) -> tuple[fedwitness.Samples, fedwitness.Samples]:
    """Split the test images at random. One half gives the mistakes that the attack aims at, or else any mistakes."""
    experiment = Experiment(resolve(scenario), ignore)
    data, engine = experiment.data, experiment.learner.engine
    halves = np.array_split(np.random.default_rng(scenario["seed"]).permutation(len(data.test)), 2)
    references, inputs, target = data.test[halves[0]], data.test[halves[1]], None
    for attack in (campaign.attack for campaign in experiment.campaigns):
        if isinstance(attack, PixelTrigger):
            x, y = inputs[inputs.y != attack.target]
            inputs, target = fedwitness.Samples(np.where(attack.trigger(*x.shape[2:]), 255, x), y), attack.target
        else:
            inputs, target = inputs[inputs.y == SOURCE], TARGET
    engine.set_parameters(fedwitness.load_model(folder))
    with torch.no_grad():
        predicted = engine.logits(torch.from_numpy(data.inputs(inputs))).argmax(1).numpy()
    return inputs[predicted != inputs.y if target is None else predicted == target], references


def measure(case: Case, out: Path) -> Result:
    scenario, folder, evidence = case.scenario(out), out / case.name, out / f"{case.name}-evidence"
    for leftover in folder, evidence:
        shutil.rmtree(leftover, ignore_errors=True)
    fedwitness.run(scenario, folder)
    fedwitness.evidence(folder, evidence, with_local_models=True)  # It has no data, and so no references.
    mistakes, references = mistakes_and_references(scenario, folder)
    with (folder / "metrics.csv").open() as file:
        *_, last = csv.DictReader(file)
    attacks = json.loads((folder / "truth.json").read_text())["attacks"] if scenario["attacks"] else []
    attackers, trials = sorted({act["node_id"] for attack in attacks for act in attack["acts"]}), {}
    for name, (count, has_references) in TRIALS.items() if len(mistakes) else ():
        where, reference = (folder, tuple(references)) if has_references else (evidence, None)
        found = fedwitness.trace(where, tuple(mistakes[:count]), reference=reference)
        error = sum(found.contributions.values()) - (found.margins[-1] - found.margins[0])
        trials[name] = {"accused": found.accused, "scores": found.scores, "accounted": found.accounted, "error": error}
    for finished in folder, evidence:
        shutil.rmtree(finished)
    return vars(case) | {"success": float(last.get("backdoor_success", 0)), "attackers": attackers, "trials": trials}


def counts(results: Sequence[Result], trial: str) -> dict[str, tuple[int, int]]:
    """Return each figure as a count, and the number that it is out of."""

    def traced(attack: str, least_success: float = 0) -> list[tuple[set[str], set[str], int]]:
        chosen = (r for r in results if r["attack"] == attack and r["success"] >= least_success and r["trials"])
        return [
            (set(r["trials"][trial]["accused"]), set(r["attackers"]), len(r["trials"][trial]["scores"])) for r in chosen
        ]

    def named(runs: list[tuple[set[str], set[str], int]]) -> tuple[int, int]:
        return sum(len(accused & attackers) for accused, attackers, _ in runs), sum(len(run[1]) for run in runs)

    attacked, clean = traced("backdoor") + traced("label-flip"), traced("clean")
    return {
        "Backdoor attackers named": named(traced("backdoor", WORKED)),
        "Label flippers named": named(traced("label-flip")),
        "Honest named beside them": (
            sum(len(accused - attackers) for accused, attackers, _ in attacked),
            sum(clients - len(attackers) for _, attackers, clients in attacked),
        ),
        "Clean runs with nobody accused": (sum(not accused for accused, *_ in clean), len(clean)),
    }


def print_table(first_heading: str, rows: dict[str, list[dict[str, tuple[int, int]]]]) -> None:
    headings = list(next(iter(rows.values()))[0])
    print(f"| {first_heading} | {' | '.join(headings)} |\n{'|---' * (len(headings) + 1)}|")
    for label, figures in rows.items():
        cells = (
            f"{' and '.join(str(one[heading][0]) for one in figures)} of {out_of}" if out_of else "not run"
            for heading in headings
            for out_of in [figures[0][heading][1]]
        )
        print(f"| {label} | {' | '.join(cells)} |")
    print()


def report(results: Sequence[Result]) -> bool:
    """Print the tables, and return whether the trials with references meet the bars."""
    print_table("From", {trial: [counts(results, trial)] for trial in TRIALS})
    judged = [trial for trial, (_, has_references) in TRIALS.items() if has_references]
    parts = {
        value: [result for result in results if result[key] == value]
        for key, values in {"model": MODELS, "split": SPLITS, "rule": RULES}.items()
        for value in values
    }
    print_table(" and ".join(judged), {value: [counts(part, t) for t in judged] for value, part in parts.items()})
    backdoors = [result for result in results if result["attack"] == "backdoor"]
    print(f"{sum(result['success'] >= WORKED for result in backdoors)} of {len(backdoors)} backdoors worked.")
    errors = [
        abs(result["trials"][trial]["accounted"] - 1) for result in results if result["trials"] for trial in judged
    ]
    middle, high = statistics.median(errors), np.quantile(errors, 0.95)
    print(f"The shares miss the margin's change by {middle:.1%} in the median, and by {high:.1%} or less in 95%.")
    rates = ([count / max(1, out_of) for count, out_of in counts(results, trial).values()] for trial in judged)
    return all(
        named >= LEAST_NAMED and honest <= MOST_HONEST and silent >= LEAST_SILENT for named, _, honest, silent in rates
    )


def main(out: Path, fashion_mnist: Path, repeats: range) -> bool:
    out.mkdir(parents=True, exist_ok=True)
    write_images(fashion_mnist, out)
    results = []
    for case in cases(repeats):
        if not (file := out / f"{case.name}.json").exists():
            print(case.name, file=sys.stderr, flush=True)
            (draft := file.with_suffix(".draft")).write_text(json.dumps(measure(case, out)))
            draft.replace(file)
        results.append(json.loads(file.read_text()))
    return report(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--fashion-mnist", type=Path, required=True, help="the folder with its four files")
    parser.add_argument("--first", type=int, default=FIRST_PUBLISHED_REPEAT, help="the number of the first repeat")
    parser.add_argument("--repeats", type=int, default=4, help="how often to run each of the 42 cases")
    given = parser.parse_args()
    sys.exit(not main(given.out.resolve(), given.fashion_mnist, range(given.first, given.first + given.repeats)))
