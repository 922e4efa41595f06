"""The attack and defence tables in the docs: python scripts/reproduce_tables.py OUT [FOLDER WITH FASHION-MNIST]

It goes on where it stopped. Each run's models are deleted once its closing audit is done.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

from fedwitness.attacks.model.fang import Variant, variant_for
from fedwitness.scenarios.loading import load_plan
from fedwitness.sweeps.sweep import run_sweep

SEEDS = [0, 1, 2]
FAULTY = 2


def by_the_faulty(*attacks: dict[str, Any], **rounds: int) -> list[dict[str, Any]]:
    return [attack | {"clients": FAULTY} | rounds for attack in attacks]


AGGREGATORS: list[Any] = [
    "fedavg",
    "median",
    {"name": "trimmed-mean", "trim": FAULTY},
    "geometric-median",
    {"name": "krum", "faulty": FAULTY},
    {"name": "bulyan", "faulty": FAULTY},
    "centered-clipping",
    "fltrust",
    "foolsgold",
    "flame",
]
UNTARGETED = [
    {"name": "label-flip"},
    {"name": "sign-flip", "factor": 4},
    {"name": "noise"},
    {"name": "alie", "z": 3},
    {"name": "ipm"},
    {"name": "min-max"},
]
QUIET = [UNTARGETED[0], {"name": "label-noise", "rate": 1}, UNTARGETED[3], UNTARGETED[5]]
BACKDOOR, SCALE = {"name": "backdoor"}, {"name": "scale", "factor": 5}
DEFENSES = [
    [],
    ["norm-clip"],
    ["adaptive-clip"],
    [{"name": "server-dp", "noise_multiplier": 0.1}],
    [{"name": "client-dp", "noise_multiplier": 0.03}],
]


def untargeted(variant: Variant) -> dict[str, list[Any]]:
    """Every untargeted attack, against the aggregators that this variant of `fang` suits."""
    rules = [rule for rule in AGGREGATORS if variant_for(rule if isinstance(rule, str) else rule["name"]) == variant]
    attacks = [*UNTARGETED, {"name": "fang", "against": variant}]
    return {"server.aggregator": rules, "attacks": [[], *map(by_the_faulty, attacks)]}


SWEEPS: dict[str, dict[str, list[Any]]] = {
    "aggregators": untargeted("trimmed-mean"),
    "krum-and-bulyan": untargeted("krum"),
    "backdoors": {
        "server.aggregator": ["fedavg", "fltrust", "foolsgold", "flame"],
        "attacks": [by_the_faulty(attack) for attack in (BACKDOOR, {"name": "dba"}, {"name": "neurotoxin"})],
    },
    "replacement": {"defenses": DEFENSES, "attacks": [by_the_faulty(BACKDOOR, SCALE, from_round=10)]},
    "mixing": {
        "server.aggregator": [AGGREGATORS[4]],
        "defenses": [[{"name": "nnm", "faulty": FAULTY}]],
        "attacks": [[], by_the_faulty(UNTARGETED[4]), by_the_faulty(UNTARGETED[5])],
    },
    "durability": {
        "attacks": [
            by_the_faulty(BACKDOOR, from_round=11),
            by_the_faulty(BACKDOOR, to_round=5),
            by_the_faulty({"name": "neurotoxin"}, to_round=5),
        ]
    },
    "many": {"attacks": [[attack | {"clients": 5}] for attack in QUIET]},
}


def main(out: Path, data: str | None) -> None:
    scenario = {
        "rounds": 10,
        "data": {
            "name": "fashion-mnist",
            "path": data,
            "partition": {"name": "dirichlet", "alpha": 1.0},
            "samples_per_client": 600,
        },
        "clients": {"count": 11},
    }
    for name, axes in SWEEPS.items():

        def watch(done: int, total: int, row: dict[str, Any] | None, name: str = name) -> None:
            if row:
                print(f"{name} {done}/{total} {row['run']} {row['verdict'] or row['error']}", file=sys.stderr)
                shutil.rmtree(out / name / row["run"] / "nodes", ignore_errors=True)

        result = run_sweep(load_plan(scenario | {"sweep": axes | {"seed": SEEDS}}), out / name, None, watch)
        print(f"## {name}", *(table.markdown() for table in result.tables), sep="\n\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None)
