"""Refuses, before training, client settings that contradict each other."""

from ..errors import BadSetting
from .schema import Scenario


def check_training(scenario: Scenario) -> None:
    """`scenario` is as the user gave it, so `model_fields_set` tells which keys were written."""
    if scenario.clients.momentum and scenario.clients.optimizer != "sgd":
        raise BadSetting("clients.momentum", "this is a setting of sgd, not of adam")
