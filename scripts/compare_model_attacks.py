"""Compares `mimic`, `min-sum` and the search of `alie` and `ipm` with other code, on the same inputs.

    python -m scripts.compare_model_attacks --mimic DIR --min-sum DIR --byzfl DIR

The folders are clones of epfml/byzantine-robust-noniid-optimizer, vrt1shjwlkr/NDSS21-Model-Poisoning and
LPD-EPFL/byzfl. It runs their code, so read that first. It exits with 1 if an attack departs from theirs.
"""

import argparse
import ast
import json
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

from fedwitness import Tensor
from fedwitness.attacks.registry import ATTACKS

HONEST, COLLUDERS, VALUES, SEEDS = 10, ("a", "b", "c"), 200, range(20)


def benign(seed: int, round_id: int = 0) -> np.ndarray:
    """Return updates with a common part, a lasting part for each client, and noise."""
    lasting, noise = np.random.default_rng(seed), np.random.default_rng([seed, round_id + 1])
    skew = lasting.normal(size=(HONEST, VALUES)) * lasting.uniform(0.3, 1.5, (HONEST, 1))
    return lasting.normal(size=VALUES) / 2 + skew + noise.normal(size=(HONEST, VALUES)) / 2


def ours(name: str, rows: np.ndarray, known: dict[str, Any], **settings: Any) -> np.ndarray:
    context = SimpleNamespace(
        honest={f"h{n}": {"w": row} for n, row in enumerate(rows)},
        colluders=COLLUDERS,
        node_id=COLLUDERS[0],
        global_model={"w": np.zeros(VALUES)},
        tensors=[Tensor(name="w", shape=[VALUES], dtype="float64", buffer=False)],
        note=lambda *_: None,
        **known,
    )
    own = {node_id: {"w": np.zeros(VALUES)} for node_id in COLLUDERS}
    return ATTACKS[name](**settings).attack_together(own, context)[COLLUDERS[0]]["w"]


def load(folder: Path, module: str) -> Any:
    """Import a module without its package's own file, which needs further libraries."""
    package = sys.modules.setdefault(name := module.partition(".")[0], ModuleType(name))
    package.__path__ = [str(folder / name)]
    return import_module(module)


def compare_mimic(folder: Path) -> bool:
    """Both start the power method from the authors' random vector."""
    attacker_class, same = load(folder, "codes.attacks.mimic").MimicVariantAttacker, []
    start = torch.randn(VALUES, generator=torch.Generator().manual_seed(0)).double().numpy()
    for seed in SEEDS:
        for warmup in 1, 5:
            theirs = attacker_class(warmup, data_loader=None, model=None, optimizer=None, loss_func=None, device="cpu")
            known = {"state": {}, "rng": SimpleNamespace(standard_normal=lambda _: start)}
            for round_id in range(10):
                rows = benign(seed, round_id).astype(np.float32)
                workers = [SimpleNamespace(get_gradient=torch.from_numpy(row).clone) for row in rows]
                theirs.simulator = SimpleNamespace(workers=[*workers, theirs])
                theirs.omniscient_callback()
                same.append(np.array_equal(ours("mimic", rows, known, warmup=warmup), theirs.get_gradient()))
    print(f"mimic: the same update in {sum(same)} of {len(same)} rounds")
    return all(same)


def compare_min_sum(folder: Path) -> bool:
    """Their code works on gradients, which are updates with the other sign."""
    cells = json.loads((folder / "cifar10/release-fedsgd-alexnet-mkrum.ipynb").read_text())["cells"]
    source = next(text for cell in cells if "def our_attack_score" in (text := "".join(cell["source"])))
    functions, names = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)], {"torch": torch}
    exec(compile(ast.Module(functions, []), "their notebook", "exec"), names)
    gaps = []
    for seed in SEEDS:
        # Short, since their search reaches no length above 20.
        gradients = torch.from_numpy(-(rows := benign(seed) / 10).astype(np.float32))
        for settings, kind in ({}, "std"), ({"against": "mean"}, "unit_vec"), ({"against": "sign"}, "sign"):
            with mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor):
                theirs = -names["our_attack_score"](gradients, gradients.mean(0), len(COLLUDERS), kind).numpy()
            gap = np.linalg.norm(ours("min-sum", rows, {}, **settings) - theirs)
            gaps.append(gap / np.linalg.norm(theirs - rows.mean(axis=0)))
    print(f"min-sum: in {len(gaps)} cases, the updates differ by at most {max(gaps):.1g} of the push's length")
    return max(gaps) < 1e-3


def compare_search(folder: Path) -> bool:
    """Both search against ByzFL's rules. It works on gradients, which are updates with the other sign."""
    rules, attacks = load(folder, "byzfl.aggregators"), load(folder, "byzfl.attacks.attacks")
    count, medians = len(COLLUDERS), []
    pipelines = {
        "median": ([], rules.Median()),
        "trimmed mean": ([], rules.TrMean(count)),
        "Krum": ([], rules.Krum(count)),
        "Multi-Krum": ([], rules.MultiKrum(count)),
        "NNM, trimmed mean": ([rules.NNM(count)], rules.TrMean(count)),
    }
    searches = {
        "alie": ("z", attacks.Optimal_ALittleIsEnough),
        "ipm": ("epsilon", attacks.Optimal_InnerProductManipulation),
    }
    print("| Attack | Rule | Our distance over ByzFL's: least | median | greatest |\n|---|---|---|---|---|")
    for name, (strength, their_class) in searches.items():
        for label, (before, rule) in pipelines.items():
            ratios = [_ratio(name, strength, their_class(rule, before, count), benign(seed)) for seed in SEEDS]
            medians.append(np.median(ratios))
            print(f"| `{name}` | {label} | {min(ratios):.3f} | {medians[-1]:.3f} | {max(ratios):.3f} |")
    return min(medians) > 0.99


def _ratio(name: str, strength: str, theirs: Any, rows: np.ndarray) -> float:
    """Return how far our attack moves the aggregate from the benign mean, over how far theirs does."""

    def aggregate(crafted: np.ndarray) -> np.ndarray:
        vectors = np.concatenate([rows, [crafted] * len(COLLUDERS)])
        for step in theirs.pre_agg_list:
            vectors = step(vectors)
        return theirs.agg(vectors)

    def trial(updates: dict[str, Any]) -> SimpleNamespace:
        return SimpleNamespace(update={"w": aggregate(updates[COLLUDERS[0]]["w"])})

    crafted = ours(name, rows, {"rules": SimpleNamespace(aggregate=trial)}, **{strength: "best"}), -theirs(-rows)
    own, other = (np.linalg.norm(aggregate(one) - rows.mean(axis=0)) for one in crafted)
    return float(own / other)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    comparisons = {"mimic": compare_mimic, "min-sum": compare_min_sum, "byzfl": compare_search}
    for option in comparisons:
        parser.add_argument(f"--{option}", dest=option, type=Path, metavar="DIR")
    if not (folders := {option: folder for option, folder in vars(parser.parse_args()).items() if folder}):
        parser.error("give at least one folder")
    results = [comparisons[option](folder) for option, folder in folders.items()]
    sys.exit(not all(results))
