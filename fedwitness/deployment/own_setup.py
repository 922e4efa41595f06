"""Reads what a silo brings to a task, and checks it before any task waits for that silo."""

import inspect
from dataclasses import dataclass

from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.defenses.base import Defense, has_step
from fedwitness.fl_nodes.events import ignore

from ..errors import BadSetting
from ..experiment.data import load_data
from ..experiment.learner import Learner
from ..experiment.training import objective_of
from ..plugins.experiments import MODEL
from ..plugins.rules import DEFENSE
from ..scenarios.schema import Scenario
from .config import ClientConfig
from .held_out_file import write_held_out
from .status import Status


@dataclass(frozen=True)
class OwnSetup:
    """A client's settings, defences and data, as its own config gives them."""

    scenario: Scenario
    defenses: list[Defense]
    data: DataSet

    @classmethod
    def read(cls, config: ClientConfig, status: Status) -> "OwnSetup":
        scenario = config.scenario()
        defenses = _own_defenses(scenario)
        data = load_data(scenario.data, ignore, objective_of(scenario).targets)
        log_notes(data, status)
        write_held_out(config, scenario, data, status.log)
        _check_model(scenario, data, status)
        return cls(scenario, defenses, data)


def log_notes(data: DataSet, status: Status) -> None:
    for note in data.notes:
        status.log(f"data: {note}")


def _check_model(scenario: Scenario, data: DataSet, status: Status) -> None:
    """Build the model now, so that a broken one fails before the task waits for this client."""
    try:
        Learner(scenario, data, will_fork=False)
    except BadSetting as error:
        # The task may have features or classes that this silo's file lacks, and a model of fixed size fits those.
        told = inspect.signature(MODEL.find(scenario.model.name)).parameters.keys()
        if not data.meaning or {"input_shape", "classes"} <= told:
            raise
        status.log(f"the model fails on this silo's own columns, and will be tried on the task's: {error.problem}")


def _own_defenses(scenario: Scenario) -> list[Defense]:
    defenses: list[Defense] = [DEFENSE.build(entry, Defense) for entry in scenario.defenses]
    for n, defense in enumerate(defenses):
        if not (has_step(defense, "on_client") or has_step(defense, "on_peer_request")):
            raise BadSetting(f"defenses.{n}", "it has no step on a client. It belongs in the server's config.")
    return defenses
