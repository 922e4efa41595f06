"""Writes small local inputs for Flower's examples, under the names that they ask Hugging Face's hub for.

`load_dataset`, `from_pretrained` and `evaluate.load` take a folder of that name first, so the apps need no change.
All data comes with scikit-learn.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_TRAIN, _TEST = 400, 100
_METRIC = """
import datasets
import evaluate


class Accuracy(evaluate.Metric):
    def _info(self):
        columns = dict.fromkeys(("predictions", "references"), datasets.Value("int32"))
        return evaluate.MetricInfo(description="", citation="", features=datasets.Features(columns))

    def _compute(self, predictions, references):
        return {"accuracy": sum(p == r for p, r in zip(predictions, references)) / len(references)}
"""


def write_inputs(folder: Path, names: list[str]) -> None:
    """Write these data sets, models and metrics into the folder that the app will run in."""
    for name in names:
        (folder / name).mkdir(parents=True)
        _WRITERS[name](folder / name)


def _save(folder: Path, columns: dict[str, Any]) -> None:
    from datasets import Dataset

    table = Dataset.from_dict(columns)
    for split, rows in ("train", range(_TRAIN)), ("test", range(_TRAIN, _TRAIN + _TEST)):
        if kept := rows[: max(len(table) - rows.start, 0)]:
            table.select(kept).to_parquet(folder / f"{split}.parquet")


def _images(folder: Path) -> None:
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = [Image.fromarray(np.uint8(image * 15)).resize((32, 32)).convert("RGB") for image in digits.images]
    _save(folder, {"img": images[: _TRAIN + _TEST], "label": digits.target[: _TRAIN + _TEST]})


def _iris(folder: Path) -> None:
    from sklearn.datasets import load_iris

    x, y = load_iris(return_X_y=True)
    names = "sepal_length", "sepal_width", "petal_length", "petal_width"
    _save(folder, dict(zip(names, x.T, strict=True)) | {"species": y})


def _table(folder: Path) -> None:
    from sklearn.datasets import load_breast_cancer

    x, y = load_breast_cancer(return_X_y=True)
    _save(folder, {f"x{place}": x[:, place] for place in range(14)} | {"income": np.where(y, "high", "low")})


def _texts(folder: Path) -> None:
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    _save(folder, {"text": [" ".join(f"{value:.0f}" for value in row) for row in x], "label": y % 2})


def _bert(folder: Path) -> None:
    from transformers import BertConfig, BertModel, set_seed

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(17))]
    (folder / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    set_seed(0)
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)


_WRITERS: dict[str, Callable[[Path], object]] = {
    "uoft-cs/cifar10": _images,
    "hitorilabs/iris": _iris,
    "scikit-learn/adult-census-income": _table,
    "stanfordnlp/imdb": _texts,
    "prajjwal1/bert-tiny": _bert,
    "accuracy": lambda folder: (folder / "accuracy.py").write_text(_METRIC),
}
