"""EMNIST and DBPedia as NLAFL's authors prepare them, in their make_emnist.py and make_dbpedia.py."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedwitness import DataSet, Samples
from fedwitness.fl_nodes.data.sets.dbpedia import Dbpedia


def federated_emnist(path: Path | None) -> DataSet:
    """TensorFlow Federated's digits, writer after writer, from 0 to 1 with a background of 1."""
    if path is None:
        raise ValueError("set data.path to the folder with fed_emnist_digitsonly_train.h5 and its _test.h5")
    import h5py

    def read(part: str) -> Samples:
        with h5py.File(path / f"fed_emnist_digitsonly_{part}.h5") as file:
            writers = list(file["examples"].values())
            # As bytes they take a quarter of the memory.
            x = np.concatenate([np.rint(255 * writer["pixels"][()]).astype(np.uint8) for writer in writers])
            y = np.concatenate([writer["label"][()] for writer in writers])
        return Samples(x[:, np.newaxis], y.astype(np.int64))

    return DataSet(read("train"), read("test"), classes=10, mean=[0.0], std=[255.0])


@dataclass(frozen=True)
class DbpediaPart(Dbpedia):
    """25,000 of each class's 40,000 training texts, shuffled, and every test text. Texts are padded at the end."""

    vocabulary: int = 19_998  # Their 20,000 include padding and the unknown word.

    def shape(self, path: Path) -> DataSet:
        data = super().shape(path)
        # The draws of scikit-learn's train_test_split(stratify=y, random_state=42), if the classes are equally large.
        rng = np.random.RandomState(42)
        classes = (rng.permutation(np.flatnonzero(data.train.y == label)) for label in range(data.classes))
        part = rng.permutation(np.concatenate([rows[: len(rows) * 25_000 // 40_000] for rows in classes]))
        return replace(data, train=_padded_at_the_end(data.train[part]), test=_padded_at_the_end(data.test))


def _padded_at_the_end(samples: Samples) -> Samples:
    """The model's strides skip the last four places of a row, so there they must be padding and not words."""
    is_word, x = samples.x > 0, np.zeros_like(samples.x)
    x[is_word[:, ::-1]] = samples.x[is_word]
    return Samples(x, samples.y)
