"""What `bucketing`, `arc`, `fldetector` and `validation-filter` stop, and what defeats them, in small real runs.

Each case runs without and with its defence. A finished run is kept in OUT, and is not made again.
"""

import argparse
import csv
import hashlib
import json
import shutil
import statistics
from pathlib import Path
from typing import Any

import fedwitness

Keys = dict[str, Any]

BASE = {"rounds": 10, "data": {"samples_per_client": 200}, "clients": {"count": 10}, "workers": 1}
SKEWED = {"data.partition": {"name": "dirichlet", "alpha": 0.1}}
MEDIAN = {"server.aggregator": "median"}


def attack(*names: str, clients: int, **settings: Any) -> Keys:
    """The first clients run these attacks from round 3 on. The last attack gets the settings."""
    common = {"clients": [f"client-{n}" for n in range(clients)], "from_round": 3}
    return {"attacks": [{"name": name} | common | (settings if name == names[-1] else {}) for name in names]}


CASES: list[tuple[str | Keys, str, Keys]] = [
    ("bucketing", "Skew, `median`, 2 run `mimic`", SKEWED | MEDIAN | attack("mimic", clients=2)),
    ("bucketing", "`median`, 3 run `sign-flip` times 10", MEDIAN | attack("sign-flip", clients=3, factor=10)),
    ("arc", "1 runs `sign-flip` times 10", attack("sign-flip", clients=1, factor=10)),
    ("arc", "3 run `sign-flip` times 10", attack("sign-flip", clients=3, factor=10)),
    ("fldetector", "No attack", {}),
    ("fldetector", "3 run `sign-flip` times 10", attack("sign-flip", clients=3, factor=10)),
    (
        "fldetector",
        "The same, with 7 drawn a round",
        attack("sign-flip", clients=3, factor=10) | {"clients.per_round": 7},
    ),
    ("fldetector", "2 run `backdoor` and `scale` times 5", attack("backdoor", "scale", clients=2, factor=5)),
    ("fldetector", "3 run `alie`", attack("alie", clients=3)),
    ("fldetector", "3 run `backdoor`", attack("backdoor", clients=3)),
    ("validation-filter", "No attack", {}),
    ("validation-filter", "Skew, no attack", SKEWED),
    ("validation-filter", "3 run `sign-flip` times 10", attack("sign-flip", clients=3, factor=10)),
    ({"name": "validation-filter", "faulty": 7}, "7 run `sign-flip`", attack("sign-flip", clients=7)),
    ("validation-filter", "3 run `backdoor`", attack("backdoor", clients=3)),
    ("validation-filter", "3 run `backdoor`, `rate: 0.1`", attack("backdoor", clients=3, rate=0.1)),
]


def measure(out: Path, overrides: Keys) -> dict[str, float]:
    """Return a run's last figures, and the mean of its detection rates."""
    folder = out / hashlib.sha256(json.dumps([BASE, overrides], sort_keys=True).encode()).hexdigest()[:12]
    summary = folder / "summary.json"
    if not (summary.exists() and json.loads(summary.read_text())["status"] == "completed"):
        shutil.rmtree(folder, ignore_errors=True)
        fedwitness.run(BASE, folder, overrides | {"report": False})
    if overrides["defenses"] and (verdict := fedwitness.audit(folder).verdict) != "valid":
        raise SystemExit(f"The audit of {folder} is {verdict}.")
    with (folder / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    figures = {name: float(rows[-1][name]) for name in ("accuracy", "backdoor_success") if rows[-1].get(name)}
    for column in (name for name in rows[0] if name.endswith("_positive_rate")):
        if rates := [float(row[column]) for row in rows if row[column]]:
            figures[column.split("_")[-3]] = statistics.mean(rates)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", help="the name of one defence")
    options = parser.parse_args()

    def cell(runs: list[dict[str, float]], name: str) -> str:
        return f"{statistics.mean(run[name] for run in runs):.2f}" if name in runs[0] else ""

    print(
        "| Defence | Case | Accuracy | Backdoor success | Attackers left out | Others left out |\n" + "|---" * 6 + "|"
    )
    for defense, title, keys in CASES:
        name, *settings = [defense] if isinstance(defense, str) else [defense["name"], *list(defense.items())[1:]]
        if options.only not in (None, name):
            continue
        without, guarded = (
            [measure(options.out, keys | {"defenses": chosen, "seed": seed}) for seed in range(options.seeds)]
            for chosen in ([], [defense])
        )
        changes = [
            cell(guarded, n) and f"{cell(without, n)} → {cell(guarded, n)}" for n in ("accuracy", "backdoor_success")
        ]
        label = ", ".join([f"`{name}`", *(f"`{key}: {value}`" for key, value in settings)])
        print("|", " | ".join([label, title, *changes, cell(guarded, "true"), cell(guarded, "false")]), "|", flush=True)


if __name__ == "__main__":
    main()
