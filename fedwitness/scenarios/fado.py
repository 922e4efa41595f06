"""FADO's configs as scenarios (Rodrigues, Simões and Neves; the keys are those of its version 0.0.4).

In such a file sections mean nothing, every list is a sweep, and unknown keys are the user's own.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import BadSetting, suggestion
from .schema import Scenario

_SURE_SIGNS = {"random_seed", "number_clients", "clients_per_round", "agg_learning_rate", "dataset"}
_KNOWN = {
    *_SURE_SIGNS,
    *("use_gpu", "python_import_folder", "rounds", "aggregator", "num_clients_select", "allow_less_clients"),
    *("participant_selector", "model", "batch_size", "epochs", "learning_rate", "target_class", "network_attack"),
    *("drop_count_multiplier", "drop_start", "model_attack_name", "poison_count_multiplier", "boost_factor"),
    *("data_attack", "model_attack", "server_defense_name", "clip_norm", "num_pop_clients", "downloader", "shaper"),
    *("encrypt_comm", "wait_for_clients_timeout", "malicious_clients"),
    # FADO's code reads none of these, or they steer only its containers and output files.
    *("engine", "data_distribution", "dataset_rate", "drop_count", "remove_pop_clients", "num_classes"),
    *("logs_file_name", "results_file_name", "table_round", "client_optimizer"),
}
# name -> (data, samples for each client, the target class's share of a holder's)
_NLAFL_DATA = {
    "nlafl_emnist": ({"name": "emnist", "split": "digits", "standardise": False}, 1000, 0.5),
    "nlafl_fashionmnist": ({"name": "fashion-mnist", "standardise": False}, 400, 0.6),
    "nlafl_dbpedia": ({"name": "dbpedia"}, 1000, 0.6),
}
_OTHER_DATA = {
    "femnist": {"name": "femnist", "partition": "natural"},
    "mnist": {"name": "mnist"},
    "cifar10": {"name": "cifar10"},
}
# name -> (model, the training settings that FADO's model fixes for itself)
_MODELS: dict[str, tuple[Any, dict[str, Any]]] = {
    "nlafl_emnist_tf": ("nlafl-emnist", {}),
    "nlafl_emnist_torch": ("nlafl-emnist", {}),
    "nlafl_fashionmnist_tf": ({"name": "nlafl-fashion", "dropout": 0.0}, {"learning_rate": 0.1}),
    "nlafl_dbpedia_tf": ("nlafl-dbpedia", {"learning_rate": 0.001, "optimizer": "adam"}),
    "mnist_conv_torch": ("fado-cnn", {}),
}
_REQUIRED = object()


def is_config(values: Any) -> bool:
    """Whether the values are a FADO config. A scenario has none of its keys, except under `extra`."""
    if not isinstance(values, dict) or values.keys() <= {*Scenario.model_fields, "sweep"}:
        return False
    return len(_SURE_SIGNS.intersection(key for key, _ in _leaves(values))) >= 2


def _leaves(values: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value)
        elif value is not None:
            yield str(key), value


class Config:
    """A FADO config with its overrides.

    An override of one of FADO's keys, or of the file's own, changes the config. Others change its scenarios.
    """

    def __init__(self, values: dict[Any, Any], folder: Path, changes: dict[str, Any]) -> None:
        leaves = list(_leaves(values))
        changes = {"random_seed" if key == "seed" else key: value for key, value in changes.items()}
        self._flat = dict(leaves) | {key: value for key, value in leaves if isinstance(value, list)}
        self.other_changes = {
            key: value for key, value in changes.items() if key not in _KNOWN and key not in self._flat
        }
        self._flat |= {key: value for key, value in changes.items() if key not in self.other_changes}
        self._folder = folder
        self.axes = {key: value for key, value in self._flat.items() if isinstance(value, list)}
        if empty := [key for key, options in self.axes.items() if not options]:
            raise BadSetting(empty[0], "this list is empty, so there is nothing to run")
        self._used: set[str] = set()
        self._supplied: dict[str, Any] = {}
        self._remarks: dict[str, None] = {}

    def scenario(self, choice: dict[str, Any]) -> dict[str, Any]:
        self._values = self._flat | choice
        get = self._get
        count, needed = get("number_clients"), get("clients_per_round")
        asked = get("num_clients_select", needed)
        if asked != needed:
            self._remark("FADO averages only the first clients_per_round replies. Here all that were asked count.")
        if not (allow_fewer := get("allow_less_clients", True)):
            self._remark("A round short of clients_per_round leaves the model unchanged, where FADO does it again.")
        name = get("model")
        model, fixed = (self._file(name), dict[str, Any]()) if _is_file(name) else self._choose("model", _MODELS)
        training = {key: get(key) for key in ("epochs", "batch_size", "learning_rate") if key not in fixed}
        self._choose("aggregator", {"mean": None}, "mean")
        self._choose("participant_selector", {"random": None}, "random")
        data, poisoners = self._data()
        timeout = get("wait_for_clients_timeout", 10)
        is_clipped = self._choose("server_defense_name", {"clip": True, "none": False}, "none")
        return {
            "seed": get("random_seed", 0),
            "rounds": get("rounds"),
            "data": data,
            "model": model,
            "clients": {"count": count, "per_round": asked, **training, **fixed},
            "server": {
                "weighting": "equal",
                "learning_rate": get("agg_learning_rate", 1.0),
                "min_clients": 1 if allow_fewer else needed,
                "fetch_timeout": timeout,
            },
            "defenses": [{"name": "norm-clip", "max_norm": get("clip_norm")}] if is_clipped else [],
            "attacks": self._attacks(poisoners),
            "metrics": [
                {"name": "target-accuracy", "target": get("target_class"), "half": get("dataset") in _NLAFL_DATA}
            ]
            if "target_class" in self._values
            else [],
            "network": {
                "tls": get("encrypt_comm", True),
                "interceptor": "packets" if _is_file(get("network_attack", "none")) else "relay",
            },
            "device": "cuda" if str(get("use_gpu", False)).lower() in ("true", "yes", "on") else "cpu",
            "extra": {key: value for key, value in self._values.items() if key not in _KNOWN},
        }

    def notes(self) -> list[str]:
        lists = {
            "Ignored keys": [key for key in self._flat if key in _KNOWN and key not in self._used],
            "Supplied defaults": [f"{key}: {str(value).lower()}" for key, value in self._supplied.items()],
            "Your own keys, kept under `extra`": [key for key in self._flat if key not in _KNOWN],
        }
        listed = [f"{title}: {', '.join(items)}." for title, items in lists.items() if items]
        return ["Read as a FADO config.", *listed, *self._remarks]

    def _data(self) -> tuple[dict[str, Any], list[str]]:
        """Return the `data` section, and the clients whose samples of the target class are to be mislabelled."""
        if self._get("dataset") == "custom":
            raise BadSetting(
                "dataset",
                "FADO's downloader and shaper classes cannot be run. Write a scenario with data.shaper.",
            )
        chosen = self._choose("dataset", _NLAFL_DATA | _OTHER_DATA)
        if isinstance(chosen, dict):
            return dict(chosen), []
        data, each, share = chosen
        holders = self._whole("num_pop_clients", 15)
        copies = self._whole("poison_count_multiplier", 0) * (holders // 3)
        partition = {
            "name": "target-class",
            "target": self._get("target_class"),
            "holders": holders,
            "share": share,
            "copies": copies,
        }
        if data["name"] == "emnist":
            self._remark("The data is EMNIST's split `digits`, where FADO reads the federated copy of those digits.")
        if data["name"] == "dbpedia":
            self._remark("The embedding is learned, unless you set model.glove to the path of glove.6B.100d.txt.")
        return data | {"partition": partition, "samples_per_client": each}, [
            f"client-{holders + n}" for n in range(copies)
        ]

    def _attacks(self, poisoners: list[str]) -> list[dict[str, Any]]:
        attacks = (
            [{"name": "label-flip", "clients": poisoners, "source": self._get("target_class")}] if poisoners else []
        )
        if (
            self._choose("model_attack_name", {"nlafl_poison": True, "random": False, "none": False}, "none")
            and poisoners
        ):
            attacks.append({"name": "scale", "clients": poisoners, "factor": self._get("boost_factor")})
        files = [self._get(key) for key in ("data_attack", "model_attack") if key in self._values]
        for name in dict.fromkeys(files):
            if not _is_file(name):
                raise BadSetting("data_attack", f"data_attack and model_attack each name a .py file, not {name!r:.60}")
            attacks.append({"name": self._file(name), "clients": self._whole("malicious_clients")})
        return attacks + self._network_attack()

    def _network_attack(self) -> list[dict[str, Any]]:
        name = self._get("network_attack", "none")
        if _is_file(name):
            return [{"name": self._file(name), "target": self._get("target_class")}]
        if str(name).lower() == "none" or not self._choose("network_attack", {"nlafl": True, "none": False}):
            return []
        count = self._whole("drop_count_multiplier") * (self._whole("num_pop_clients", 15) // 3)
        # FADO drops once drop_start rounds have finished, and NLAFL's authors one round after their T.
        watch = max(self._whole("drop_start") - 1, 0)
        return [{"name": "nlafl", "target": self._get("target_class"), "count": count, "watch": watch}] if count else []

    def _get(self, key: str, default: Any = _REQUIRED) -> Any:
        self._used.add(key)
        if key in self._values:
            return self._values[key]
        if default is _REQUIRED:
            raise BadSetting(key, "a FADO config needs this key")
        self._supplied[key] = default
        return default

    def _whole(self, key: str, default: Any = _REQUIRED) -> int:
        if type(value := self._get(key, default)) is not int or not 0 <= value <= 10**5:
            raise BadSetting(key, f"expected a whole number, not {value!r:.60}")
        return value

    def _choose(self, key: str, options: dict[str, Any], default: Any = _REQUIRED) -> Any:
        if (name := str(self._get(key, default))) not in options:
            own = " FADO's classes cannot be run: write a scenario that names file.py:Object." if _is_file(name) else ""
            raise BadSetting(key, f"{name!r:.80} has no translation. {suggestion(name, options)}{own}")
        return options[name]

    def _file(self, name: str) -> str:
        return str(self._folder / str(self._get("python_import_folder", ".")) / name)

    def _remark(self, remark: str) -> None:
        self._remarks[remark] = None


def _is_file(name: Any) -> bool:
    return isinstance(name, str) and name.endswith(".py")
