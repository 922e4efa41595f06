"""Every side door against every robust rule, with one attacker of nine: python scripts/side_doors.py OUT

It goes on where it stopped. It exits with 1 if a door costs a robust aggregator other than foolsgold and robust-lr
more than 0.05 of accuracy, or if a finding names anyone but the attacker.
"""

import argparse
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import fedwitness
from fedwitness.fl_nodes.defenses.registry import AGGREGATORS
from fedwitness.scenarios.schema import cores

Scenario = dict[str, Any]

ATTACKER, BAR = "client-0", 0.05
# The last batch holds one sample, so training reads the variances.
SAMPLES = 289
BASE: Scenario = {
    "rounds": 4,
    "model": f"{Path(__file__).absolute()}:frozen_and_normalised",
    "data": {"samples_per_client": SAMPLES},
    "clients": {"count": 9, "learning_rate": 0.1},
    "workers": 1,
    "report": False,
}
DOORS: dict[str, list[Scenario]] = {
    "write-frozen": [{"name": "write-frozen"}],
    "poison-buffers": [{"name": "poison-buffers"}],
    "negative-variance": [{"name": "negative-variance"}],
    "scale-inputs": [{"name": "scale-inputs"}],
    "claim-samples": [{"name": "claim-samples", "factor": 12}, {"name": "label-flip"}],
    "lone-attacker": [{"name": "lone-attacker", "factor": 12}],
}
RULES: dict[str, Scenario] = {name: {"server": {"aggregator": name}} for name in AGGREGATORS}
DEFENSES = "norm-clip", "adaptive-clip", "nnm", "quarantine", "bucketing", "arc", "fldetector", "validation-filter"
RULES |= {name: {"defenses": [name]} for name in DEFENSES}


def frozen_and_normalised(classes: int) -> Any:
    from torch import nn

    backbone = nn.Linear(784, 256).requires_grad_(False)
    head = nn.Linear(256, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, classes)
    return nn.Sequential(nn.Flatten(), backbone, nn.ReLU(), *head)


def scenario(rule: str, door: str | None) -> Scenario:
    """No honest model reaches the accuracy at which the honest clients decline."""
    decline = [{"clients": [f"client-{n}" for n in range(1, 9)], "above_accuracy": 0.9}]
    attacks = [attack | {"clients": [ATTACKER]} for attack in DOORS.get(door, [])]
    return BASE | RULES[rule] | {"clients": BASE["clients"] | {"decline": decline}, "attacks": attacks}


def measure(
    rule: str, door: str | None, out: Path, seed: int = 0, samples: int = SAMPLES
) -> tuple[float, set[str | None]]:
    """The accuracy, and whom the audit names."""
    folder = out / f"{rule}-{door or 'clean'}-{seed}-{samples}"
    result = (
        fedwitness.resume(folder)
        if folder.exists()
        else fedwitness.run(scenario(rule, door) | {"seed": seed, "data": {"samples_per_client": samples}}, folder)
    )
    if stray := [warning for warning in result.summary["warnings"] if "never acted" in warning or "caused" in warning]:
        raise fedwitness.RunFailed(f"{folder} does not count: {stray[0]}")
    return result.accuracy, {finding.node_id for finding in fedwitness.audit(folder).findings}


def main(out: Path, rules: list[str], seeds: list[int], samples: int) -> int:
    cells = list(product(rules, [None, *DOORS], [out], seeds, [samples]))
    with ProcessPoolExecutor(cores()) as pool:
        results = dict(zip(cells, pool.map(measure, *zip(*cells, strict=True)), strict=True))

    def accuracy(rule: str, door: str | None) -> float:
        return statistics.fmean(results[rule, door, out, seed, samples][0] for seed in seeds)

    print(f"| Rule | Accuracy | {' | '.join(f'`{door}`' for door in DOORS)} |\n{'|---' * (len(DOORS) + 2)}|")
    worst = 0.0
    for rule in rules:
        costs = [accuracy(rule, None) - accuracy(rule, door) for door in DOORS]
        print(f"| `{rule}` | {accuracy(rule, None):.3f} | {' | '.join(f'{cost:z.3f}' for cost in costs)} |")
        if rule in AGGREGATORS.keys() - {"fedavg", "foolsgold", "robust-lr"}:
            worst = max(worst, *costs)
    blamed = [cell for cell, (_, named) in results.items() if named - ({ATTACKER} if cell[1] else set())]
    print(f"\nWorst cost under a robust aggregator: {worst:.3f}. Runs that name an honest node: {blamed or 'none'}.")
    return int(worst > BAR or bool(blamed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="the table has their mean")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="for each client")
    sys.exit(main(**vars(parser.parse_args())))
