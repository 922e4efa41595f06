"""A scenario's plug-ins, and the user's own files that they need."""

import os
from operator import attrgetter

from ..flower.project import Project
from ..plugins.experiments import ATTACK, AUGMENTATION, DATA, METRIC, MODEL, OBJECTIVE, PARTITION
from ..plugins.files import split_file_reference
from ..plugins.helpers import helper_files
from ..plugins.kind import Kind
from ..plugins.parameters import named_files
from ..plugins.rules import AGGREGATOR, ALGORITHM, DEFENSE, OPTIMIZER, SCHEDULE, SELECTOR
from ..settings.groups import PlugIn
from .schema import Scenario

# Where a scenario names a plug-in, or a list of them.
KINDS = {
    "model": MODEL,
    "data": DATA,
    "data.partition": PARTITION,
    "server.aggregator": AGGREGATOR,
    "server.selector": SELECTOR,
    "attacks": ATTACK,
    "defenses": DEFENSE,
    "metrics": METRIC,
    "algorithm": ALGORITHM,
    "objective": OBJECTIVE,
    "server.optimizer": OPTIMIZER,
    "clients.schedule": SCHEDULE,
    "clients.augment": AUGMENTATION,
}


def own_plug_ins(scenario: Scenario) -> list[str]:
    """Return the names of the plug-ins that are not built in. It loads none of them."""
    names = [entry.name for kind, entry in _entries(scenario) if entry.name not in kind.built_in]
    app = f"the Flower app in {scenario.flower.app}" if scenario.flower else None
    return [*names, *filter(None, [scenario.data.downloader, scenario.data.shaper, app])]


def own_files(scenario: Scenario) -> list[str]:
    """Return the Python files that the scenario names, and those of its Flower app."""
    named = {reference[0] for name in own_plug_ins(scenario) if (reference := split_file_reference(name))}
    return sorted(named.union(map(str, Project.read(scenario.flower.app).source_files() if scenario.flower else ())))


def imported_files(scenario: Scenario) -> list[str]:
    """Return the user's own modules that those files import."""
    helpers = {str(file) for name in own_plug_ins(scenario) for file in helper_files(name)}
    return sorted(helpers.difference(own_files(scenario)))


def parameter_files(scenario: Scenario) -> list[str]:
    """Return the files and folders that the plug-ins' parameters name, and that exist."""
    named = (file for kind, entry in _entries(scenario) for file in named_files(kind, entry).values())
    return sorted(map(str, set(filter(os.path.exists, named))))


def entries_at(scenario: Scenario, key: str) -> list[PlugIn]:
    """Return the plug-ins at one of the keys of `KINDS`."""
    found = attrgetter(key)(scenario)
    return found if isinstance(found, list) else [found]


def _entries(scenario: Scenario) -> list[tuple[Kind, PlugIn]]:
    return [(kind, entry) for key, kind in KINDS.items() for entry in entries_at(scenario, key)]
