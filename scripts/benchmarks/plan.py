"""The work of one run of fedwitness, in files that its peers read. It imports nothing of fedwitness."""

import json
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Turn(NamedTuple):
    """One client's work in one round. `train` and `test` are its rows of the plan's `train` and `client-test`."""

    client: int
    train: slice
    test: slice
    #: What dropout draws from.
    seed: int
    #: The places in `train` for each step. Those from `first_scored` on give the training score.
    batches: list[NDArray[np.int64]]
    first_scored: int

    @property
    def samples(self) -> int:
        return self.train.stop - self.train.start


@dataclass(frozen=True)
class Plan:
    """`folder` also holds the module, the scaled samples, and fedwitness's own `Results`."""

    folder: Path
    clients: int
    #: The names of the tensors that travel, in order.
    tensors: list[str]
    optimizer: str
    learning_rate: float
    aggregator: str
    #: The turns of each round, from round 1.
    rounds: list[list[Turn]]

    @staticmethod
    def read(folder: str | Path) -> "Plan":
        return Plan(Path(folder), **pickle.loads(Path(folder, "plan.pickle").read_bytes()))

    def write(self) -> None:
        fields = {name: value for name, value in vars(self).items() if name != "folder"}
        (self.folder / "plan.pickle").write_bytes(pickle.dumps(fields))

    @property
    def module_file(self) -> Path:
        """The pickled PyTorch module, which holds the first global model."""
        return self.folder / "module.pickle"

    @property
    def expected(self) -> "Results":
        return Results(self.folder / "expected", len(self.rounds))

    def samples(self, part: str) -> list[NDArray[Any]]:
        """Map the inputs and labels of `train`, `client-test` or `server-test`. All processes share their memory."""
        return [np.load(self.folder / f"{part}-{name}.npy", mmap_mode="c") for name in "xy"]

    def write_samples(self, part: str, *arrays: NDArray[Any]) -> None:
        for name, array in zip("xy", arrays, strict=True):
            np.save(self.folder / f"{part}-{name}.npy", array)


class ClientScores(NamedTuple):
    """What a client reports of a round. The accuracies of `base` and `test` are on its own test data."""

    round: int
    client: int
    base_accuracy: float
    test_accuracy: float
    training_accuracy: float
    training_loss: float


@dataclass(frozen=True)
class Results:
    """What a contender reached. `rounds_file` gets a line as each round ends."""

    folder: Path
    rounds: int

    @property
    def rounds_file(self) -> Path:
        return self.folder / "rounds.jsonl"

    @property
    def kept_rounds(self) -> tuple[int, int]:
        """The rounds whose models are stored."""
        return 1, self.rounds

    def add_clients(self, scores: Iterable[ClientScores]) -> None:
        _append(self.folder / "clients.jsonl", scores)

    def end_round(self, number: int, weights: Sequence[ArrayLike]) -> None:
        """Say that a round's model is ready. The first and the last are stored, outside the time of the rounds."""
        if number == 1:
            self.add_model(number, weights)
        _append(self.rounds_file, [number])
        if number == self.rounds > 1:
            self.add_model(number, weights)

    def add_score(self, accuracy: float, loss: float) -> None:
        _append(self.folder / "server.jsonl", [(accuracy, loss)])

    def add_model(self, number: int, weights: Sequence[ArrayLike]) -> None:
        np.savez(self.folder / f"model-{number}.npz", *weights)

    def clients(self) -> list[ClientScores]:
        return sorted(ClientScores(*line) for line in _read(self.folder / "clients.jsonl"))

    def server_scores(self) -> list[list[float]]:
        """Return the accuracy and the loss of each round's model."""
        return _read(self.folder / "server.jsonl")

    def model(self, number: int) -> list[NDArray[Any]]:
        with np.load(self.folder / f"model-{number}.npz") as stored:
            return list(stored.values())


def _append(file: Path, lines: Iterable[Any]) -> None:
    with file.open("ab", buffering=0) as out:  # In one write, so that processes can share the file.
        out.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())


def _read(file: Path) -> list[Any]:
    return [json.loads(line) for line in file.read_text().splitlines()]
