"""Digests a Keras model's config, without the names, seeds and initialisers that do not change what it computes."""

import hashlib
import json
import warnings
from typing import Any

from .engine import Trace, versions_of

_IGNORED = {"seed", "shared_object_id", "build_config", "build_input_shape", "compile_config", "batch_shape", "shape"}
# Under these keys, a text is the name of a layer.
_NAMING = {"name", "keras_history", "input_layers", "output_layers"}


def trace_of(model: Any) -> Trace:
    """A config does not show what a user's own layer or function does, so a model with one has no trace."""
    libraries = versions_of({"keras"})
    try:
        _require_keras_own(type(model).__module__)
        with warnings.catch_warnings(action="ignore"):  # They are about loading a config, which nobody does.
            config = json.dumps(_plain(model.get_config(), {}), sort_keys=True)
    except Exception:  # Or one of its layers has no config.
        return Trace(libraries)
    return Trace(libraries, hashlib.sha256(config.encode()).hexdigest())


def _plain(value: Any, numbers: dict[str, int], key: str = "") -> Any:
    """Copy a part of a config, with each name replaced by its number in the order of first use."""
    if isinstance(value, list | tuple):
        return [_plain(item, numbers, key) for item in value]
    if not isinstance(value, dict):
        return numbers.setdefault(value, len(numbers)) if key in _NAMING and isinstance(value, str) else value
    if value.get("class_name") == "DTypePolicy":
        return value["config"]["name"]
    if "module" in value or value.get("class_name") == "__lambda__":
        _require_keras_own(value.get("module") or "")
    kept = (name for name in value if name not in _IGNORED and not name.endswith("initializer"))
    return {name: _plain(value[name], numbers, key if key in _NAMING else name) for name in kept}


def _require_keras_own(module: str) -> None:
    if module.partition(".")[0] != "keras":
        raise LookupError(f"{module} is not a part of Keras")
