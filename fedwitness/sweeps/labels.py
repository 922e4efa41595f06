"""Short names for a sweep's values."""

import itertools
import json
from functools import partial
from pathlib import Path
from typing import Any

from ..plugins.files import public_name, split_file_reference
from ..plugins.object_names import OBJECT_NAME


def labels_of(options: list[Any]) -> list[Any]:
    """Return the shortest labels that tell the options apart: names, then with parameters, then with their places."""
    for with_folder, detail in itertools.product((False, True), repeat=2):
        labels = [_label(option, detail, with_folder) for option in options]
        if len(set(map(str, labels))) == len(labels):
            return labels
    return [json.dumps(option, default=str) for option in options]


def full_labels(options: list[Any]) -> list[str]:
    """Return labels with the parameters, which stay the same when options are added unless two would be alike."""
    plain = [str(_label(option, detail=True, with_folder=False)) for option in options]
    labels = [
        label if plain.count(label) == 1 else str(_label(option, detail=True, with_folder=True))
        for option, label in zip(options, plain, strict=True)
    ]
    return [label if labels.count(label) == 1 else f"{label} #{n}" for n, label in enumerate(labels, 1)]


def short_label(value: Any) -> str:
    """Return a value's shortest label."""
    return str(_label(value, detail=False, with_folder=False))


def _label(value: Any, detail: bool, with_folder: bool) -> Any:
    label = partial(_label, detail=detail, with_folder=with_folder)
    if isinstance(value, list):
        return "+".join(str(label(item)) for item in value) or "none"
    if isinstance(value, dict):
        settings = ", ".join(f"{key}={label(item)}" for key, item in value.items() if key != "name")
        if "name" not in value:
            return settings
        return f"{label(value['name'])}({settings})" if detail and settings else label(value["name"])
    if isinstance(value, str) and (stored := OBJECT_NAME.fullmatch(value)):
        return f"{stored['label']}@{stored['digits'][:6]}" if with_folder else stored["label"]
    if isinstance(value, str) and with_folder and split_file_reference(value):
        return "/".join(Path(value).parts[-2:])
    if isinstance(value, str):
        return public_name(value).rpartition(".py:")[2]
    return value if type(value) in (int, float) else str(value).lower()
