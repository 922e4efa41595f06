"""Draws tiny scenarios with no attack, which differ in all that a client's training depends on."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedwitness.experiment.data import load_data
from fedwitness.fl_nodes.events import ignore
from fedwitness.scenarios.resolving import resolve
from scripts.clean_runs import HEART_COLUMNS, OPTIMISERS, SPLITS, Scenario, pick

PLUG_INS = Path(__file__).absolute().with_name("plug_ins.py")
_EXAMPLES = PLUG_INS.parents[2] / "examples"
_IMAGE_MODELS = {name: name for name in ("mlp", "cnn", "resnet", "densenet")} | {
    "dropout and BatchNorm": f"{PLUG_INS}:with_dropout",
    "frozen backbone": f"{PLUG_INS}:with_frozen_backbone",
    "Keras": f"{_EXAMPLES / 'my_keras_model.py'}:build",
    "NumPy learner": f"{_EXAMPLES / 'my_learner.py'}:Softmax",
}
_ON_HOSPITALS = {
    "hospitals": ("classification", {"label": "num", "relabel": dict.fromkeys("234", "1")}),
    "hospitals, by AUC": ({"name": "classification", "metric": "auc"}, {"label": "num"}),
    "regression": ("regression", {"label": "age"}),
    "multi-label": ("multi-label", {"label": ["sex", "exang"]}),
}
_ON_TEXT = {"text-cnn": "classification", "lstm": "classification", "lstm-lm": "next-token"}
# Seeds take these in turn. Their lengths have no common factor, so that the combinations vary.
_TASKS = [*_IMAGE_MODELS, *_ON_HOSPITALS, *_ON_TEXT, "cnn", "resnet"]
_HISTORIES = ["unbroken", "resumed", "unbroken", "repaired", "unbroken"]
_ALGORITHMS = ["fedavg", "fednova", "fedprox", "scaffold"]

_AUGMENTATIONS = [[], [], ["flip", "crop"], ["rotate", "cutout"], ["noise"]]
_PRIVACY = [[], [], [], [{"name": "client-dp", "noise_multiplier": 0.01}], ["dp-sgd"]]
_SERVERS = [{}, {}, {}, {"optimizer": "momentum"}, {"optimizer": "yogi"}, {"aggregator": "median"}]


@dataclass(frozen=True)
class Sources:
    """Where the real data is."""

    images: Path
    heart: Path
    dbpedia: Path


def task_of(seed: int) -> str:
    return _TASKS[seed % len(_TASKS)]


def history_of(seed: int) -> str:
    return _HISTORIES[seed % len(_HISTORIES)]


def cut_images(file: Path) -> Path:
    """Write 500 images of MNIST to a file, since clients score all of the test split in each round."""
    x, y = load_data(resolve({}).data, ignore).train[np.random.default_rng(0).permutation(8000)[:500]]
    np.savez(file, x=x, y=y)
    return file


def drawn_scenarios(seed: int, sources: Sources) -> Iterator[Scenario]:
    """Yield scenarios for the seed's task, without end. Some of them combine settings that fedwitness refuses."""
    rng, task = np.random.default_rng(seed), task_of(seed)
    algorithms = _ALGORITHMS[:2] if task == "NumPy learner" else _ALGORITHMS  # It cannot run the others.
    while True:
        count = 4 if task in _ON_HOSPITALS else pick([3, 4, 5], rng)
        clients = {
            "count": count,
            "per_round": pick([None, None, max(3, count - 1)], rng),
            "availability": pick([1.0, 1.0, 1.0, 0.8], rng),
            "batch_size": pick([7, 16, 32], rng),
            "schedule": pick(["constant", "constant", "cosine"], rng),
            "weight_decay": pick([0.0, 0.0, 0.001], rng),
            "augment": pick(_AUGMENTATIONS, rng) if task in _IMAGE_MODELS else [],
        }
        clients |= pick([{}, {}, {"epochs": 2}, {"steps": 5}], rng) | pick(OPTIMISERS, rng)
        scenario = _learning(task, sources, rng) | {
            "seed": seed,
            "rounds": pick([3, 4], rng),
            "algorithm": algorithms[seed % len(algorithms)],
            "clients": clients,
            "server": pick(_SERVERS, rng) | {"fetch_timeout": 60},
            "defenses": pick(_PRIVACY, rng),
            "secure_aggregation": pick([False, True], rng),
            "workers": pick([1, 1, 2, 3], rng),
            "report": False,
        }
        # Neither can be repaired, which would show only after the run.
        yield scenario | ({"defenses": [], "secure_aggregation": False} if history_of(seed) == "repaired" else {})


def _learning(task: str, sources: Sources, rng: np.random.Generator) -> dict[str, Any]:
    """Return the task's data, model and objective."""
    if task in _IMAGE_MODELS:
        data = {"name": "npz", "path": str(sources.images), "partition": pick(SPLITS, rng)}
        return {"data": data, "model": _IMAGE_MODELS[task]}
    if task in _ON_TEXT:
        data = {"name": "dbpedia", "path": str(sources.dbpedia), "length": 12, "vocabulary": 200}
        return {"data": data | {"samples_per_client": 60}, "model": task, "objective": _ON_TEXT[task]}
    objective, labels = _ON_HOSPITALS[task]
    files = sorted(map(str, sources.heart.glob("processed.*.data")))
    data = {"name": "csv", "path": files, "columns": HEART_COLUMNS.split(), "partition": "natural"}
    return {"data": data | labels, "objective": objective}
