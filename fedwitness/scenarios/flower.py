"""Completes a scenario that names a Flower app, and refuses what needs the app's data or its training loop."""

from collections.abc import Iterator
from typing import Any

from fedwitness.attacks.base import Attack, overridden
from fedwitness.attacks.privacy.base import PrivacyAttack
from fedwitness.fl_nodes.defenses.base import uses_server_data
from fedwitness.fl_nodes.defenses.privacy import DpSgd

from ..errors import BadSetting
from ..flower.probe import require_flower, settings_of
from ..flower.project import Project
from ..plugins.experiments import ATTACK
from ..plugins.files import public_name
from . import overrides
from .rule_checks import build_rules
from .schema import Scenario

# As in Flower.
_DEFAULT_CLIENTS = 2
_IN_THE_APP = "this is the Flower app's own. Change its code, or its run config with --set flower.config.KEY=VALUE."
_TRAINING = ("epochs", "batch_size", "learning_rate", "optimizer", "momentum", "weight_decay", "steps", "schedule")
#: The keys that mean nothing beside a Flower app, each with the reason.
REFUSED = {
    **dict.fromkeys(("data", "model", "objective", "algorithm", "start_from", "device"), _IN_THE_APP),
    **dict.fromkeys((f"clients.{name}" for name in (*_TRAINING, "augment")), _IN_THE_APP),
    "metrics": "a metric is given the data, and a Flower app keeps its own. Return the figure from its evaluate_fn.",
    **dict.fromkeys(("stop_at", "stop_at_accuracy"), "a Flower app runs all its rounds. Set rounds instead."),
    "secure_aggregation": "it needs each client's sample count before round 1, and a Flower app gives none until then.",
}
_ON_DATA = ("attack_data", "own_samples", "check", "measure")
_ON_TRAINING = ("attack_hyperparameters", "attack_training")


class AppReader:
    """Adds to scenarios what their Flower apps ask for. It runs a ServerApp once for each of its configs."""

    def __init__(self) -> None:
        self._taken: dict[str, dict[str, Any]] = {}
        self.notes: list[str] = []

    def completed(self, values: Any) -> Any:
        """Return a scenario's raw values with its app's, if it has one. Those that it gives itself come first."""
        if not isinstance(values, dict) or values.get("flower") is None:
            return values
        for key, reason in REFUSED.items():
            if (given := _given(values, key)) is not None and given is not False:
                raise BadSetting(key, reason)
        app = Scenario.check({"flower": values["flower"]}).flower
        assert app
        project = Project.read(app.app, app.config)
        require_flower()
        if app.taken:
            return values
        named = {key: value for key in ("count", "names") if (value := _given(values, f"clients.{key}")) is not None}
        clients = Scenario.check({"clients": named or {"count": project.nodes or _DEFAULT_CLIENTS}}).clients
        count = len(clients.names) if clients.names else clients.count
        if not (named or project.nodes or self.notes):
            self.notes.append(f"The app names no number of SuperNodes, so {count} clients run. Set clients.count.")
        if (key := repr((app, count))) not in self._taken:
            self._taken[key] = settings_of(app.app, app.config, count)
        return _merged(values, self._taken[key], count)


def _merged(values: dict[str, Any], taken: dict[str, Any], count: int) -> Any:
    merged = overrides.overridden(values, "flower.taken", taken)
    for key, value in (taken | {"clients.count": count}).items():
        if key == "server.learning_rate" and _is_named(_given(values, "server.optimizer")):
            continue  # That rate was for the app's optimiser.
        if (given := _given(values, key)) is None:
            merged = overrides.overridden(merged, key, value)
        elif isinstance(value, dict) and isinstance(given, dict) and not _is_named(given):
            merged = overrides.overridden(merged, key, value | given)
    return merged


def _is_named(entry: Any) -> bool:
    return isinstance(entry, str) or (isinstance(entry, dict) and "name" in entry)


def _given(values: Any, key: str) -> Any:
    for part in key.split("."):
        values = values.get(part) if isinstance(values, dict) else None
    return values


def without_refused_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Drop from a dumped scenario the defaults that its Flower app does not follow."""
    kept = {key: value for key, value in values.items() if key not in REFUSED}
    return kept | {"clients": {key: v for key, v in values["clients"].items() if f"clients.{key}" not in REFUSED}}


def check_flower(scenario: Scenario) -> None:
    """Refuse the attacks and the rules that cannot run beside a Flower app."""
    for key, name, need in _needs(scenario):
        raise BadSetting(key, f"{public_name(name)} needs {need}, which a Flower app keeps to itself")


def _needs(scenario: Scenario) -> Iterator[tuple[str, str, str]]:
    for n, entry in enumerate(scenario.attacks):
        attack = ATTACK.build(entry, Attack)
        if (
            overridden(attack, _ON_DATA)
            or attack.knows_data
            or attack.needs_classes
            or isinstance(attack, PrivacyAttack)
        ):
            yield f"attacks.{n}", entry.name, "the data"
        if attack.needs_torch:
            yield f"attacks.{n}", entry.name, "the model"
        if overridden(attack, _ON_TRAINING):
            yield f"attacks.{n}", entry.name, "the training loop"
    rules = build_rules(scenario)
    if uses_server_data(rules.aggregator):
        yield "server.aggregator", scenario.server.aggregator.name, "the data"
    for n, defense in enumerate(rules.defenses):
        if uses_server_data(defense) or isinstance(defense, DpSgd):
            yield f"defenses.{n}", scenario.defenses[n].name, "the data"
    for n, rule in enumerate(scenario.clients.decline):
        if rule.above_accuracy is not None:
            yield f"clients.decline.{n}", "above_accuracy", "the clients' accuracies"
