"""Gives the scenario's values that compute what a built-in strategy of Flower does, and refuses any other."""

from collections.abc import Callable
from typing import Any

from ...errors import BadSetting

Settings = dict[str, Any]

_PACKAGES = ("flwr.serverapp.strategy.", "flwr.server.strategy.")
# These change no result.
_HARMLESS = {"__init__", "__repr__", "__str__", "summary"}


def refusal(problem: str) -> BadSetting:
    return BadSetting("flower.app", problem)


def _momentum(strategy: Any, cohort: int) -> Settings:
    beta = float(strategy.server_momentum)
    optimizer = {"server.optimizer": {"name": "momentum", "beta": beta}} if beta > 0 else {}
    return optimizer | {"server.learning_rate": float(strategy.server_learning_rate)}


def _adaptive(name: str, **more: Any) -> Callable[[Any, int], Settings]:
    def settings(strategy: Any, cohort: int) -> Settings:
        own = {"beta1": float(strategy.beta_1), "tau": float(strategy.tau)}
        own |= {} if name == "adagrad" else {"beta2": float(strategy.beta_2)}
        return {"server.optimizer": {"name": name, **own, **more}, "server.learning_rate": float(strategy.eta)}

    return settings


def _trimmed_mean(strategy: Any, cohort: int) -> Settings:
    share = float(strategy.beta)
    # Flower cuts 28 of 100 at a share of 0.29, and runs where its share cuts none. A count does the same.
    cut = int(share * cohort)
    trim = share if cut and cut == int(share * cohort + 1e-9) else cut
    return {"server.aggregator": {"name": "trimmed-mean", "trim": trim}}


def _krum(strategy: Any, cohort: int) -> Settings:
    is_legacy = hasattr(strategy, "num_clients_to_keep")
    if (kept := strategy.num_clients_to_keep if is_legacy else strategy.num_nodes_to_select) > 1:
        raise refusal(
            f"{type(strategy).__name__} weighs the {kept} models that it keeps by their samples, and krum does not. "
            f"Start FedAvg in the app, and add --set server.aggregator='{{name: krum, keep: {kept}}}'"
        )
    faulty = strategy.num_malicious_clients if is_legacy else strategy.num_malicious_nodes
    return {"server.aggregator": {"name": "krum", "faulty": int(faulty)}}


_RULES: dict[str, Callable[[Any, int], Settings]] = {
    "FedAvg": lambda strategy, cohort: {},
    # Its server averages, and sends μ in the config. The proximal term is the ClientApp's.
    "FedProx": lambda strategy, cohort: {},
    "FedAvgM": _momentum,
    "FedAdam": _adaptive("adam", bias_correction="flower"),
    "FedYogi": _adaptive("yogi"),
    "FedAdagrad": _adaptive("adagrad"),
    "FedMedian": lambda strategy, cohort: {"server.aggregator": {"name": "median"}},
    "FedTrimmedAvg": _trimmed_mean,
    "Krum": _krum,
    "MultiKrum": _krum,
}


def built_in_name(strategy: Any) -> str:
    """Name the strategy of Flower's that this one behaves as. Raises `BadSetting` unless there is a rule for it."""
    own = type(strategy)
    base = next((kind for kind in own.__mro__ if kind.__module__.startswith(_PACKAGES)), object)
    if base.__name__.startswith("FedXgb"):
        raise refusal(f"the strategy {own.__name__} exchanges trees. Only a model of arrays with fixed shapes can run.")
    if base.__name__ not in _RULES:
        raise refusal(
            f"the audit cannot replay the strategy {own.__name__}. It knows Flower's {', '.join(_RULES)}. "
            "Start FedAvg in the app, and choose a rule with --set server.aggregator=NAME or --set defenses=[NAME]."
        )
    layers = [vars(strategy), *(vars(kind) for kind in own.__mro__ if kind not in base.__mro__)]
    for name in sorted({name for layer in layers for name in layer} - _HARMLESS):
        if callable(getattr(base, name, None)) and not name.startswith("__"):
            raise refusal(
                f"the strategy {own.__name__} overrides {name} of {base.__name__}, and that code would not run. "
                f"Start {base.__name__} itself, and bring a rule of your own with --set server.aggregator=file.py:Rule."
            )
    return base.__name__


def rule_settings(strategy: Any, cohort: int) -> Settings:
    """Return the aggregator and the server's optimiser, unless they are the plain mean and the plain step."""
    return _RULES[built_in_name(strategy)](strategy, cohort)
