"""Computes and words the ε that a ledger's records declare, for an evidence folder and its report."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses.base import Defense
from fedwitness.fl_nodes.defenses.privacy import GaussianMechanism

from ..errors import BadSetting
from ..plugins.rules import DEFENSE
from ..runs.privacy_spent import PrivacySpent
from ..runs.results import format_number
from ..settings.groups import PlugIn

_MECHANISMS = [
    name for name, rule in DEFENSE.built_in.items() if isinstance(rule, type) and issubclass(rule, GaussianMechanism)
]


def privacy_rules(task: records.Task) -> list[records.Rule]:
    """Return the task's built-in defences that add privacy noise."""
    return [rule for rule in task.defenses if rule.name in _MECHANISMS]


def declared_privacy(tasks: Sequence[records.Task], stored: Iterable[records.Record]) -> dict[str, Any] | None:
    """Return `privacy` as summary.json has it, or None if the newest task declares no built-in privacy noise.

    It has only the defence's name if the tasks declare what no scenario could, or differ in their noise.
    """
    if not (tasks and (rules := privacy_rules(tasks[-1]))):
        return None
    rule = rules[0]
    if all(privacy_rules(task) == [rule] for task in tasks):
        with suppress(BadSetting, ValueError, ArithmeticError):
            mechanism = DEFENSE.build(PlugIn.check(rule.parameters | {"name": rule.name}), Defense)
            return PrivacySpent({rule.name: mechanism}, tasks[-1].rounds, lambda: stored).summary()
    return {"defense": rule.name, "epsilon": None}


def describe_privacy(privacy: Mapping[str, Any]) -> list[str]:
    """Return one sentence with the figures of `declared_privacy`, and one on whose word they rest."""
    name, epsilon = privacy["defense"], privacy["epsilon"]
    if epsilon is None:
        spent = "ε is unknown, since the ledger declares settings that cannot be accounted for"
    else:
        spent = f"the most that a client spent on this ledger is ε = {format_number(epsilon)}"
        spent += f" at δ = {privacy['delta']:g}"
    if "target_epsilon" in privacy:
        target = privacy["target_epsilon"]
        spent += ". The task has no target" if target is None else f". The target is ε = {target:g}"
    if name == "server-dp":
        basis = "This follows from what the server declared. Only an audit with its noise.secret can verify the noise."
    else:
        basis = "This follows from what the clients declared. No audit can verify that they added the noise."
    return [f"Under {name}, {spent}.", basis]
