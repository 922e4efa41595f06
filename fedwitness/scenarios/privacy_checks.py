"""Completes the settings of differential privacy, and refuses whatever would make the reported ε untrue."""

from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.base import Algorithm
from fedwitness.fl_nodes.defenses.base import Defense, has_step
from fedwitness.fl_nodes.defenses.privacy import DEFAULT_NOISE, DpSgd, GaussianMechanism, ServerDp
from fedwitness.fl_nodes.parts import is_built_in
from fedwitness.fl_nodes.strategy import Rules

from ..errors import BadSetting
from ..plugins.experiments import AUGMENTATION
from ..plugins.rules import DEFENSE, declaration
from ..settings.groups import PlugIn
from .schema import Scenario

_MOST_DELTA = 0.01


def adds_privacy_noise(scenario: Scenario) -> bool:
    return any(_is_a(GaussianMechanism, entry.name) for entry in scenario.defenses)


def uses_dp_sgd(scenario: Scenario) -> bool:
    return any(_is_a(DpSgd, entry.name) for entry in scenario.defenses)


def refuse_blank_noise(entry: PlugIn) -> None:
    """Refuse a key for the noise that has no value. It must be called before the defaults are filled in."""
    if _is_a(GaussianMechanism, entry.name):
        for key in "epsilon", "noise_multiplier":
            if entry.parameters.get(key, 0) is None:
                raise BadSetting(key, "it has no value. Give a number, or remove this key.")


def with_noise_or_target(defense: dict[str, Any]) -> dict[str, Any]:
    """Return a defence's settings with exactly one of `noise_multiplier` and `epsilon`, if it adds privacy noise.

    The other key is left out, so that a task without a target is declared just as earlier releases declared it.
    """
    if not _is_a(GaussianMechanism, defense["name"]):
        return defense
    noise, target = defense.get("noise_multiplier"), defense.get("epsilon")
    if noise is not None and target is not None:
        raise BadSetting("epsilon", "the noise is calibrated from this, so it replaces noise_multiplier. Give one.")
    if target is not None:
        return {key: value for key, value in defense.items() if key != "noise_multiplier"}
    given = {key: value for key, value in defense.items() if key != "epsilon"}
    return given | {"noise_multiplier": DEFAULT_NOISE if noise is None else noise}


def declared_defense(entry: PlugIn, rounds: int) -> records.Rule:
    """Return a defence as its task declares it. The server's calibrated noise is stated, for the audit to replay."""
    rule = declaration(DEFENSE, entry)
    if _is_a(ServerDp, entry.name) and entry.parameters.get("epsilon"):
        rule["parameters"] |= {"noise_multiplier": DEFENSE.build(entry, Defense).noise(rounds)}
    return records.Rule(**rule)


def check_privacy(scenario: Scenario, rules: Rules) -> None:
    """Refuse any setting under which the ε would not cover what is released."""
    places = [n for n, defense in enumerate(rules.defenses) if isinstance(defense, GaussianMechanism)]
    if not places:
        return
    if len(places) > 1:
        raise BadSetting("defenses", "use one of server-dp, client-dp and dp-sgd, once")
    if type(rules.algorithm).client_payload is not Algorithm.client_payload:
        raise BadSetting("algorithm", "its clients send a payload beside the model, which the ε would not cover")
    if isinstance(mechanism := rules.defenses[places[0]], ServerDp):
        _check_server_dp(scenario, rules, places[0])
    elif isinstance(mechanism, DpSgd):
        if mechanism.delta > _MOST_DELTA:
            problem = f"at {mechanism.delta:g}, ε means nothing. Give at most {_MOST_DELTA:g}"
            raise BadSetting(
                f"defenses.{places[0]}.delta", f"{problem}, and well below one over the number of records."
            )
        _check_dp_sgd(scenario, rules)


def _check_server_dp(scenario: Scenario, rules: Rules, place: int) -> None:
    """Allow only rules that see nothing but the noisy mean, since ε holds under any post-processing."""
    need = "the ε of server-dp holds only with fedavg and no other rule that reads the updates"
    if not (rules.aggregator.is_mean and is_built_in(rules.aggregator)):
        raise BadSetting("defenses", f"{need}, and the aggregator is {scenario.server.aggregator.name}")
    for n, (entry, defense) in enumerate(zip(scenario.defenses, rules.defenses, strict=True)):
        if n != place and (has_step(defense, "before") or has_step(defense, "on_round_closed")):
            raise BadSetting("defenses", f"{need}, as {entry.name} does")
        if n < place and has_step(defense, "after"):
            raise BadSetting(f"defenses.{n}", f"{entry.name} would see the mean before its noise. List it last.")
    if not is_built_in(rules.algorithm):
        raise BadSetting("algorithm", "it may read the updates before the noise, which the ε would not cover")


def _check_dp_sgd(scenario: Scenario, rules: Rules) -> None:
    if not is_built_in(rules.algorithm):
        raise BadSetting("algorithm", "it may take other steps than the ε of dp-sgd counts. Use a built-in one.")
    for n, entry in enumerate(scenario.clients.augment):
        if entry.name not in AUGMENTATION.built_in:
            problem = "it may mix the records of a batch, which the ε of dp-sgd would not cover. Use a built-in one."
            raise BadSetting(f"clients.augment.{n}", problem)
    for n, rule in enumerate(scenario.clients.decline):
        if rule.above_accuracy is not None:
            raise BadSetting(f"clients.decline.{n}.above_accuracy", "under dp-sgd, clients publish no accuracy")


def _is_a(base: type, name: str) -> bool:
    return isinstance(found := DEFENSE.find(name), type) and issubclass(found, base)
